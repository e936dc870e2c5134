"""The commands and their options."""

import json
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import graftseg
from graftseg import GraftsegError, Model
from graftseg.cli import printing
from graftseg.runtime.processes import ProcessGroup
from graftseg.store.folder import is_model

app = typer.Typer(
    help="One medical image segmentation model that keeps growing.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ModelFolder = Annotated[Path, Argument(metavar="MODEL", help="The model's folder.")]
Data = Annotated[Path, Argument(metavar="DATA", help="A folder of labelled scans, or a CSV that lists them.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: cuda if there is one]")]
Threads = Annotated[int | None, Option(help="CPU threads.  [default: one for each available core]")]
Labels = Annotated[list[str] | None, Option("--label", metavar="VALUE=NAME", help="Name a label. Repeatable.")]
ExpertName = Annotated[str | None, Option("--expert", metavar="E", help="Use this expert, and skip the router.")]
NewName = Annotated[str | None, Option(help="The new expert's name.  [default with --replaces E: E-2, E-3, ...]")]
Minutes = Annotated[float | None, Option(help="Wall time for the whole command.")]
Steps = Annotated[int | None, Option(help="Training steps, for a run that repeats exactly.")]
Seed = Annotated[int, Option(help="Seeds the first weights, the sampling and the augmentation.")]
Extends = Annotated[str | None, Option(metavar="E", help="Join this expert's family.")]
Replaces = Annotated[str | None, Option(metavar="E", help="Start from this expert, and take over from it.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, such as mirror=false. Repeatable. `learn --dry-run` lists the keys.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("graftseg", metadata.version("graftseg"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the release.", callback=_show_version)] = False,
) -> None:
    if ProcessGroup.launched().size > 1 and context.invoked_subcommand not in ("learn", "predict"):
        raise GraftsegError(f"`{context.invoked_subcommand}` runs in one process. Start it without torchrun.")


@app.command()
def learn(
    model: ModelFolder,
    data: Data,
    name: NewName = None,
    minutes: Minutes = None,
    steps: Steps = None,
    extends: Extends = None,
    replaces: Replaces = None,
    recipe: Annotated[str | None, Option(help="default, large, setr-moe, swin-moe, or a TOML file.")] = None,
    label: Labels = None,
    seed: Seed = 0,
    force: Annotated[bool, Option("--force", help="Store the expert even if it learned nothing.")] = False,
    setting: Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print every key of the plan and the recipe, and stop.")] = False,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Add an expert for a labelled data set. The first one creates the model."""
    learner = Model(model, device=device, threads=threads, distributed=not dry_run)
    options: dict[str, Any] = {"minutes": minutes, "steps": steps, "extends": extends, "replaces": replaces}
    options |= {"recipe": recipe, "labels": _names(label), "settings": _settings(setting)}
    if dry_run:
        printing.say(
            *(f"{key} = {json.dumps(value)}" for key, value in learner.plan(data, name=name, **options).items())
        )
        return
    expert = learner.learn(data, name=name, seed=seed, force=force, started=_started(), **options)
    if ProcessGroup.launched().is_main:
        printing.learned(expert)


@app.command()
def adapt(
    model: ModelFolder,
    target: Annotated[Path, Option(metavar="IMAGES", help="Unlabelled scans. Masks among them are never read.")],
    name: NewName = None,
    source: Annotated[Path | None, Option(metavar="DATA", help="Labelled scans of another kind.")] = None,
    expert: Annotated[str | None, Option("--from", metavar="E", help="An expert, in place of --source.")] = None,
    minutes: Minutes = None,
    steps: Steps = None,
    replaces: Replaces = None,
    recipe: Annotated[str | None, Option(help="default, cycle-prototypes, or a TOML file.")] = None,
    label: Labels = None,
    seed: Seed = 0,
    setting: Settings = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Add an expert for unlabelled scans. They may be of another modality."""
    adapted = Model(model, device=device, threads=threads).adapt(
        source=source,
        from_expert=expert,
        target=target,
        name=name,
        minutes=minutes,
        steps=steps,
        replaces=replaces,
        recipe=recipe,
        labels=_names(label),
        seed=seed,
        settings=_settings(setting),
        started=_started(),
    )
    printing.adapted(adapted)


@app.command()
def predict(
    model: ModelFolder,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Scans, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the masks, manifest.json and volumes.csv go.")],
    expert: ExpertName = None,
    structures: Annotated[str | None, Option(metavar="A,B", help="Only these structures.")] = None,
    form: Annotated[
        str | None,
        Option("--format", metavar="F", help="nifti, png, masks, seg, rtstruct or slicer.  [default: as the scan]"),
    ] = None,
    quality: Annotated[str, Option(metavar="Q", help="fast, or best: slower, with test-time augmentation.")] = "fast",
    probabilities: Annotated[bool, Option("--probabilities", help="Save each structure's probabilities too.")] = False,
    preview: Annotated[bool, Option("--preview", help="Save an image of the outlines too.")] = False,
    setting: Settings = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Segment scans. The router chooses the experts for each."""
    wanted = None if structures is None else structures.split(",")
    predictor = Model(model, device=device, threads=threads, distributed=True)
    outcomes = predictor.predict_files(
        inputs,
        out,
        expert=expert,
        structures=wanted,
        format=form,
        quality=quality,
        probabilities=probabilities,
        preview=preview,
        settings=_settings(setting),
    )
    if ProcessGroup.launched().is_main:
        printing.predicted(outcomes, out)
        raise typer.Exit(any(outcome.status != "ok" for outcome in outcomes))


@app.command()
def evaluate(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model, or a folder of masks that any tool made.")],
    data: Data,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV: a row per case and structure.")] = False,
    cases: Annotated[bool, Option("--cases", help="Add every case to the table.")] = False,
    expert: ExpertName = None,
    label: Labels = None,
    tolerance: Annotated[float, Option(min=0, help="For surface Dice: mm, or pixels in a 2D image.")] = 2.0,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Score masks: Dice, HD95, ASD and surface Dice."""
    if as_json and as_csv:
        raise GraftsegError("Give --json or --csv, not both.")
    if is_model(model) or expert:
        scorer = Model(model, device=device, threads=threads)
        evaluation = scorer.evaluate(data, expert=expert, labels=_names(label), tolerance_mm=tolerance)
    else:
        evaluation = graftseg.evaluate_masks(model, data, labels=_names(label), tolerance_mm=tolerance)
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=1))
    elif as_csv:
        sys.stdout.write(evaluation.to_csv())
    else:
        printing.evaluated(evaluation, cases)
    printing.problems(f"{case}: {reason}" for case, reason in evaluation.failures.items())
    raise typer.Exit(bool(evaluation.failures))


@app.command()
def check(data: Data, label: Labels = None) -> None:
    """Show what a data set holds, and every problem in it."""
    survey = graftseg.check(data, labels=_names(label))
    printing.surveyed(survey)
    raise typer.Exit(2 if survey.problems else 0)


@app.command()
def info(model: ModelFolder, as_json: AsJson = False) -> None:
    """Show a model's families, structures and experts."""
    summary = Model(model).info()
    if as_json:
        print(json.dumps(summary, indent=1))
    else:
        printing.summarised(summary)


@app.command()
def export(
    model: ModelFolder,
    expert: Annotated[str, Argument(metavar="E", help="The expert's name.")],
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
    form: Annotated[str, Option("--format", metavar="F", help="graft, for `import`, or onnx.")] = "graft",
    licence: Annotated[str | None, Option(help="The terms to state on its model card.")] = None,
) -> None:
    """Write one expert to a file. It holds no scan."""
    printing.exported(Model(model).export(expert, out, format=form, licence=licence), out)


@app.command("import")
def import_expert(
    model: ModelFolder,
    file: Annotated[Path, Argument(metavar="FILE", help="A file from `export`.")],
    name: Annotated[str | None, Option(help="Its name here.  [default: the one it has]")] = None,
    extends: Extends = None,
) -> None:
    """Add an exported expert. The first one creates the model."""
    printing.imported(Model(model).import_expert(file, name=name, extends=extends))


@app.command()
def forget(model: ModelFolder, expert: Annotated[str, Argument(metavar="E", help="The expert's name.")]) -> None:
    """Remove an expert, unless others depend on it."""
    printing.forgotten(Model(model).forget(expert))


@app.command()
def report(
    model: ModelFolder,
    out: Annotated[Path, Option(metavar="FILE", help="The HTML file to write.")],
    data: Annotated[list[Path] | None, Argument(metavar="[DATA...]", help="Scans, labelled or not.")] = None,
    label: Labels = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Write a web page about the model. Given data, it shows masks and scores."""
    failures = Model(model, device=device, threads=threads).report(out, data or (), labels=_names(label))
    print(f"Wrote {out}." + (" It shows slices of these scans, so share it as you would them." if data else ""))
    printing.problems([f"{failures} of the cases got no mask. The page says why."] * bool(failures))
    raise typer.Exit(bool(failures))


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the scans, model and masks in this new folder.")
    ] = None,
    device: Device = None,
    threads: Threads = None,
) -> None:
    """Try it on synthetic scans. It learns two tasks, adapts one to CT, and forgets none."""
    from graftseg.demo import run_demo

    raise typer.Exit(not run_demo(out, device, threads))


def _started() -> float:
    """Return when the process began, since the interpreter's start-up counts towards the budget too."""
    return time.monotonic() - time.process_time()


def _names(pairs: list[str] | None) -> dict[int, str]:
    names = {}
    for pair in pairs or ():
        value, _, name = pair.partition("=")
        if not value.strip().isdecimal() or not name.strip() or int(value) in names:
            raise GraftsegError(f"--label {pair}: give each label value once, with its name, as in --label 1=lesion.")
        names[int(value)] = name
    return names


def _settings(pairs: list[str] | None) -> dict[str, object]:
    settings: dict[str, object] = {}
    for pair in pairs or ():
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals) or key in settings:
            raise GraftsegError(f"--set {pair}: give each key once, with its value, as in --set mirror=false.")
        settings[key] = value
    return settings
