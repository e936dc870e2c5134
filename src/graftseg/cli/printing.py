"""Results as plain text: on standard output, with problems on standard error."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from graftseg.config.plan import Plan
from graftseg.runtime.terminal import printable
from graftseg.store.adaptation import Adaptation

if TYPE_CHECKING:
    from graftseg.datasets import Survey
    from graftseg.metrics import Evaluation
    from graftseg.outputs.manifest import Outcome
    from graftseg.sharing import Forgotten, Imported
    from graftseg.store.records import Expert


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def problems(messages: Iterable[str]) -> None:
    for message in messages:
        print(printable(message), file=sys.stderr)


def learned(expert: Expert) -> None:
    training = expert.training
    say(
        f"Learned '{expert.name}' from {training.cases} cases: {training.steps} steps, {training.seconds:.0f} s in all."
    )
    table(
        ("structure", "label", "validation Dice"),
        [(s.name, s.value, training.validation_dice.get(s.name)) for s in expert.structures],
    )
    if not training.held_out_cases:
        say("No case was held out for validation.")
        return
    scored = f"Scored on {training.scored_cases} of {training.held_out_cases} held-out cases, as time allowed"
    if training.scored_step:
        say(f"{scored}, with the weights of step {training.scored_step}. Those cases were then trained on too.")
    else:
        say(f"{scored}, with the final weights.")


def adapted(expert: Expert) -> None:
    training, adaptation = expert.training, expert.adaptation
    assert adaptation
    effort = f"{training.steps} steps, {training.seconds:.0f} s in all"
    say(f"Adapted '{expert.name}' to {adaptation.target_cases} scans: {effort}.")
    rows = [
        (each.name, each.value, *dict(own).values(), own.quality, "plausible" if own.is_plausible else "doubtful")
        for each in expert.structures
        if (own := adaptation.estimates.get(each.name))
    ]
    table(("structure", "label", "agreement", "confidence", "plausibility", "similarity", "quality", "verdict"), rows)
    say(
        f"Estimated without labels on {adaptation.assessed_cases} scans, it is {adaptation.verdict} (quality "
        f"{adaptation.quality:.2f}). This is not a Dice score: look at some masks before you rely on them."
    )


def predicted(outcomes: Sequence[Outcome], out: Path) -> None:
    for outcome in outcomes:
        if outcome.message:
            message = printable(outcome.message).removeprefix(f"{printable(outcome.input)}: ")
            problems([f"{outcome.input}: {outcome.status}: {message}"])
    counts = Counter(" + ".join(outcome.experts) or outcome.status for outcome in outcomes)
    written = sum(outcome.status == "ok" for outcome in outcomes)
    say(f"Wrote {written} of {len(outcomes)} masks to {out} ({', '.join(f'{k}: {n}' for k, n in counts.items())}).")
    if any(outcome.output for outcome in outcomes):
        say(_to_review(outcomes))


def _to_review(outcomes: Sequence[Outcome]) -> str:
    """Count the masks that need review. A mask counts once for each reason, however many structures have it."""
    masks = [dict.fromkeys(each.reason for each in outcome.review) for outcome in outcomes if outcome.output]
    reasons = Counter(reason for own in masks for reason in own)
    if not reasons:
        return "No mask needs review."
    why = ", ".join(f"{reason}: {count}" for reason, count in reasons.most_common())
    return f"{sum(map(bool, masks))} of {len(masks)} masks need review ({why}). See `review` in manifest.json."


def evaluated(evaluation: Evaluation, with_cases: bool) -> None:
    unit = evaluation.unit or ""
    metrics = ("Dice", f"HD95 {unit}", f"ASD {unit}", "surface Dice")
    if with_cases:
        table(
            ("case", "structure", *metrics),
            [(s.case, s.structure, s.dice, s.hd95, s.asd, s.surface_dice) for s in evaluation.scores],
        )
        say("")
    rows: list[Sequence[object]] = [
        (s.structure, s.cases, s.dice, s.hd95, s.asd, s.surface_dice, s.missed, s.false_positive_cases)
        for s in evaluation.structures
    ]
    rows.append(("mean", "", evaluation.dice, evaluation.hd95, evaluation.asd, evaluation.surface_dice, "", ""))
    table(("structure", "cases", *metrics, "missed", "false positives"), rows)


def surveyed(survey: Survey) -> None:
    if survey.dataset and survey.shape_range:
        kind = "2D images" if survey.is_2d else "volumes"
        say(f"{survey.dataset.root}: {survey.dataset.layout}")
        say(f"{survey.case_count} {kind} of {survey.patient_count} patients, with {survey.channels} channel(s)")
        say("size: " + _ranges(*survey.shape_range, axes=2 if survey.is_2d else 3))
        if survey.spacing_range_mm:
            say("spacing in mm: " + _ranges(*survey.spacing_range_mm, axes=3))
        counts = zip(survey.dataset.structures, survey.cases_per_structure, strict=True)
        table(("structure", "label", "cases"), [(s.name or "(unnamed)", s.value, count) for s, count in counts])
    for note in survey.notes:
        say(f"Note: {note}")
    say(f"{len(survey.problems)} problem(s):" if survey.problems else "No problems.")
    problems(survey.problems)


def summarised(summary: dict[str, Any]) -> None:
    experts = {expert["name"]: expert for expert in summary["experts"]}
    for family in summary["families"]:
        say(f"Family '{family['name']}'")
        for value, name in family["labels"].items():
            around = family["parents"].get(name) or " or ".join(family["hosts"].get(name, ()))
            say(f"  {value:>4}  {name}" + (f" (in {around})" if around else ""))
        for expert in map(experts.__getitem__, family["experts"]):
            training = expert["training"]
            relation = "shares a gate with" if expert["recipe"]["gate"] else "stacks on"
            facts = [
                f"recipe {expert['recipe']['name']}",
                f"{training['parameters']:,} parameters",
                f"{expert['bytes'] / 1e6:.1f} MB",
                *([f"replaces {expert['replaces']}"] if expert["replaces"] else []),
                *([f"{relation} {' and '.join(expert['stacks_on'])}"] if expert["stacks_on"] else []),
                *(f"auxiliary label {each['name']}" for each in expert["guides"]),
                *([f"licence {expert['licence']!r}"] if expert["licence"] else []),
            ]
            dice = f", validation Dice {fmean(scores.values()):.1f}" if (scores := training["validation_dice"]) else ""
            say(f"  Expert '{expert['name']}': {', '.join(facts)}")
            say(f"    trained: {training['cases']} cases, {training['steps']} steps on {training['compute']}{dice}")
            if expert["adaptation"]:
                adaptation = Adaptation.model_validate(expert["adaptation"])
                verdict = f"{adaptation.verdict} (quality {adaptation.quality:.2f})"
                say(f"    adapted: to {adaptation.target_cases} scans, {verdict}")
            say(f"    plan: {Plan.model_validate(expert['plan']).describe()}")


def exported(card: dict[str, Any], out: Path) -> None:
    files = card["files"]
    say(f"Exported '{card['name']}' to {out} ({files[str(out)] / 1e6:.1f} MB).")
    _card(card)
    for beside in files.keys() - {str(out)}:
        say(f"The steps before and after the network are in {beside}.")
    if len(files) == 1 and not card["backbone"]["revision"]:
        say("Its backbone came from a folder, and so is in the file.")


def imported(result: Imported) -> None:
    if not result.added:
        say(f"The model has this expert already, as '{result.name}'. Nothing has changed.")
        return
    say(f"Imported '{result.name}'.")
    _card(result.card)
    say(*result.notes)


def forgotten(result: Forgotten) -> None:
    say(f"Forgot '{result.name}'.", *result.notes)
    if result.heirs:
        names = ", ".join(f"'{name}'" for name in result.heirs)
        say(f"These started from its weights, and may keep some of what it learned: {names}.")
    problems(f"{path}: no longer used, but could not be deleted. Delete it by hand." for path in result.undeleted)


def _card(card: dict[str, Any]) -> None:
    backbone, adaptation = card["backbone"], card["adaptation"]
    table(
        ("structure", "label", "validation Dice"),
        [(each["name"], each["label"], each["validation_dice"]) for each in card["structures"]],
    )
    say(f"scans: {card['modality']}, {card['channels']} channel(s)")
    say(f"trained: {card['training_cases']} cases, scored on {card['scored_cases']} held out, recipe {card['recipe']}")
    if adaptation:
        say(f"adapted: to {adaptation['scans']} scans, {adaptation['verdict']} (quality {adaptation['quality']:.2f})")
    say(f"backbone: {backbone['name']}" + (f" at {backbone['revision'][:12]}" if backbone["revision"] else ""))
    say(f"licence: {card['licence'] or 'none stated'}")
    for other in card["depends_on"]:
        say(f"with: '{other['name']}', licence: {other['licence'] or 'none stated'}")


def _ranges(least: Sequence[float], most: Sequence[float], axes: int) -> str:
    """Format the least and the greatest sizes, in the order X, Y, Z."""
    ends = [dict.fromkeys(f"{end:.4g}" for end in pair) for pair in zip(least, most, strict=True)]
    return " x ".join("-".join(pair) for pair in ends[::-1][:axes])


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print text to the left and numbers to the right. Nothing is wrapped or cut, so that it can be piped."""
    cells = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = ["<" if isinstance(value, str) else ">" for value in (rows[0] if rows else header)]
    for row in cells:
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.2f}" if isinstance(value, float) else printable(str(value))
