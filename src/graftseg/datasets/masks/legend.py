"""Map the codes in a data set's label maps to label values, as dataset.json declares or as the masks show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.masks.reading import COLOUR, WHITE, MaskFile, describe, read_mask
from graftseg.datasets.structures import Structure
from graftseg.datasets.threads import read_each
from graftseg.labels.maps import LabelMap
from graftseg.labels.runs import recode
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan, align

BINARY_CODES = frozenset({1, WHITE, 2**16 - 1})
MAX_LISTED = 8


@dataclass(frozen=True)
class Legend:
    """The meaning of a data set's label maps. `table` maps the codes of masks to the values of `Labels`."""

    structures: tuple[Structure, ...]
    table: Mapping[int, int]
    ignore: int | None = None

    @classmethod
    def declared(cls, structures: tuple[Structure, ...], ignore: int | None) -> Legend:
        values = {0, ignore or 0}.union(*(structure.members for structure in structures))
        return cls(structures, {value: value for value in values}, ignore)

    def read(self, case: Case, scan: Scan) -> Labels:
        mask = read_mask(case.labels[0], case.frame)
        table = self._translate(mask)
        if unknown := [code for code in mask.found if code not in table]:
            raise self._undeclared(mask, unknown)
        values = align(recode(mask.codes, table), mask.grid, scan, mask.path)
        ignored = values == self.ignore if self.ignore in table.values() else None
        return Labels(values if ignored is None else values * ~ignored, ignored, (True,) * len(self.structures))

    def read_predicted(self, mask: MaskFile, scan: Scan) -> LabelMap:
        """Convert another tool's mask. Unknown values stay as they are, and unknown colours get unused values."""
        table = self._translate(mask)
        spare = max([*self.table.values(), *(code for code in mask.found if code < COLOUR)])
        for code in mask.found:
            if code not in table:
                spare += code >= COLOUR
                table[code] = code if code < COLOUR else spare
        return align(recode(mask.codes, table), mask.grid, scan, mask.path)

    def _translate(self, mask: MaskFile) -> dict[int, int]:
        """Return the label value of each of the mask's codes that is known."""
        known = {code: self.table[code] for code in mask.found if code in self.table}
        if len(known) == len(mask.found) or not mask.grid.is_2d:
            return known
        values = set(self.table.values())
        foreground = [code for code in mask.found if known.get(code) != 0]
        if len(values) == 2 and len(foreground) == 1 and _is_binary_code(foreground[0]):
            return {**known, foreground[0]: max(values)}
        if mask.indices and mask.indices.get(0, 0) == 0 and values.issuperset(mask.indices.values()):
            return dict(mask.indices)
        return known

    def _undeclared(self, mask: MaskFile, codes: list[int]) -> DataError:
        listed = ", ".join(map(describe, codes[:MAX_LISTED])) + (", ..." if len(codes) > MAX_LISTED else "")
        values = sorted(self.table)
        declared = f"0-{values[-1]}" if values[-1] == len(values) - 1 else ", ".join(map(describe, values))
        subject, it = (f"label {listed} is", "it") if len(codes) == 1 else (f"labels {listed} are", "them")
        advice = f"Add {it} there, or remove {it} from the mask."
        if codes[-1] >= COLOUR:
            advice = "Save the mask with those values in place of colours."
        elif len(codes) > MAX_LISTED:
            advice = f"If this is an image, give its mask. {advice}"
        return DataError(f"{mask.path}: {subject} not in dataset.json ({declared}). {advice}")


def _is_binary_code(code: int) -> bool:
    """Return whether this code, alone on black in a 2D mask, only marks foreground and names no particular label."""
    return code in BINARY_CODES or code >= COLOUR


@dataclass
class _Inventory:
    """A summary of the codes in a data set's masks, whose size does not grow with their number."""

    codes: set[int] = field(default_factory=set)
    corners: Counter[int] = field(default_factory=Counter)
    indices: set[tuple[int, int]] = field(default_factory=set)
    all_2d: bool = True
    all_binary: bool = True

    def add(self, mask: MaskFile) -> None:
        self.codes.update(mask.found)
        self.corners.update(mask.codes[0, [0, 0, -1, -1], [0, -1, 0, -1]].tolist())
        self.indices.update(mask.indices.items())
        self.all_2d &= mask.grid.is_2d
        self.all_binary &= sum(code > 0 for code in mask.found) <= 1

    def table(self) -> dict[int, int]:
        has_colours = max(self.codes, default=0) >= COLOUR
        background = self.corners.most_common(1)[0][0] if has_colours and 0 not in self.codes else 0
        foreground = sorted(self.codes - {0, background})
        colours = [code for code in foreground if code >= COLOUR]
        is_binary = self.all_binary and len(colours) <= 1 and all(map(_is_binary_code, foreground))
        if self.all_2d and (len(foreground) == 1 or is_binary):
            return {0: 0, background: 0, **dict.fromkeys(foreground, 1)}
        indices = dict(self.indices)
        is_one_palette = len(self.indices) == len(indices) == len(set(indices.values()))
        if has_colours and is_one_palette and indices.get(background) == 0:
            # Some masks of the set may hold the indices themselves, as grey levels.
            plain = self.codes - set(indices)
            if plain <= set(indices.values()):
                return {0: 0, **{code: code for code in plain}, **indices}
        if has_colours:
            foreground.sort(key=lambda code: code.to_bytes(4, "little"))  # red, then green, then blue
        values = range(1, len(foreground) + 1) if has_colours else foreground
        return {0: 0, background: 0, **dict(zip(foreground, values, strict=True))}


def discover_legend(cases: Sequence[Case], threads: int, problems: list[str]) -> Legend:
    """Read every mask to find the classes. Masks that cannot be read are reported in `problems`."""
    inventory = _Inventory()
    for mask in read_each(lambda case: read_mask(case.labels[0], case.frame), cases, threads):
        if isinstance(mask, DataError):
            problems.extend(mask.problems)
        else:
            inventory.add(mask)
    table = inventory.table()
    colours = {value: describe(code) for code, value in table.items() if code >= COLOUR}
    values = sorted(set(table.values()) - {0})
    return Legend(tuple(Structure(None, v, frozenset({v}), colours.get(v)) for v in values), table)
