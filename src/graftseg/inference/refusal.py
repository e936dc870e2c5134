"""Refusing a scan that no expert accepts.

1. Each expert stores features of its training scans, its supports. `routing/calibration.py` sets the greatest distance
   from them that the expert accepts.
2. `Match.accepts`, in `routing/matching.py`, is true if the scan's distance is at most that. An expert that cannot read
   the scan, such as one for 2D images given a volume, never accepts it.
3. If no expert accepts the scan, `router.py` tries it in other orientations, or without a blank border.
4. If none does even then, `Predictor.predict` returns the status "unrecognized", no mask, and the message below.
"""

from graftseg.inference.router import Route
from graftseg.scans.modality import looks_like_hounsfield
from graftseg.transforms.preprocessing import incompatibility


def refusal_message(route: Route) -> str:
    """Explain why no expert accepts the scan, and what the user can do."""
    scan, expert = route.frames[0], route.nearest.expert
    if reason := incompatibility(scan, expert.plan.preprocessing):
        return (
            f"No expert can read this scan, even with --expert. The nearest family is '{expert.family}', "
            f"and {reason}. Learn scans of this kind first."
        )
    message = (
        f"Unlike every scan that this model has learned. The nearest family is '{expert.family}', at "
        f"{route.nearest.ratio:.2f} times the distance that it accepts. "
    )
    ct = [match.expert.family for match in route.matches if match.distance and match.expert.acceptance.hounsfield]
    if ct and not looks_like_hounsfield(values := scan.pixels[0]):
        message += (
            f"Its values, from {values.min():g} to {values.max():g}, are not Hounsfield units (HU), "
            f"which family '{ct[0]}' needs. If it is a CT, export it again in HU, with its slope and intercept. "
        )
    if not (scan.is_2d or scan.native.has_position):
        message += "It has no orientation of its own: for an array, give `affine` in place of `spacing_mm`. "
    return f"{message}To use it anyway: --expert {expert.name}"
