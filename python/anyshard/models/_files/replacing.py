"""Replaces a saved model or a checkpoint so that a kill at any moment leaves no mixture.

The new files are written to a hidden folder within the target, and then renamed. docs/guides/saving.md
says what a reader finds at each moment.
"""

import contextlib
import filecmp
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

INTERRUPTED = "A save was interrupted while it replaced the files here. Save the model again.\n"

_STAGING = re.compile(r"[._]saving-(\w+)")
_STEM = r"(?P<stem>model|adapter_model)(?P<variant>\.[^/]+?)?"
_SINGLE = re.compile(rf"{_STEM}\.safetensors")
_INDEX = re.compile(r"(?P<stem>model)\.safetensors\.index(?P<variant>\.[^/]+)?\.json")
_PART = re.compile(rf"{_STEM}(-anyshard\d+)?(?P<number>-\d{{5}}-of-\d{{5}})\.safetensors")
_CONFIGURATIONS = "config.json", "adapter_config.json"
_NOT_LOADED = "README.md", "training_args.bin"
_TRAINING_STATE = re.compile(
    r"optimizer(\.pt|-sharded)|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth|(adapter_)?config\.json"
)
_REPLACED = "_replaced-"


def new_staging(staging: Path, other_writers: Collection[str] = ()) -> None:
    """Makes the folder `staging`, and clears what killed saves left beside it."""
    staging.parent.mkdir(parents=True, exist_ok=True)
    for each in staging.parent.iterdir():
        match = _STAGING.fullmatch(each.name)
        if match and match[1] not in other_writers and each.is_dir():
            shutil.rmtree(each)
    staging.mkdir()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _files_in(folder: Path) -> list[Path]:
    return sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())


def _set_of(file: Path) -> tuple[Path, str, str | None] | None:
    """A key that is equal for all weight files of one save, however it is split. None for other
    files."""
    match = next(
        filter(None, (each.fullmatch(file.name) for each in (_PART, _SINGLE, _INDEX))), None
    )
    return match and (file.parent, match["stem"], match["variant"])


def _name_parts_afresh(index: Path, folder: Path) -> None:
    """Gives the new weight files unused names, since those that an older index in `folder` lists
    must stay until the new index replaces it."""
    contents = json.loads(index.read_text())
    parts = set(contents["weight_map"].values())
    for tag in itertools.chain([""], (f"-anyshard{n}" for n in itertools.count(1))):
        names = {part: re.sub(r"(?=-\d{5}-of-\d{5}\.safetensors$)", tag, part) for part in parts}
        if not any((folder / name).exists() for name in names.values()):
            break
    if tag:
        for part, name in names.items():
            index.with_name(part).rename(index.with_name(name))
        contents["weight_map"] = {key: names[part] for key, part in contents["weight_map"].items()}
        index.write_text(json.dumps(contents, indent=2))


def prepare_replacing(staging: Path, folder: Path) -> Callable[[], None]:
    """Gives a function that moves all files of `staging` into `folder`, and deletes the weights that
    they outdate. Until it is called, no file of `folder` has changed."""
    for index in (file for file in _files_in(staging) if _INDEX.fullmatch(file.name)):
        _name_parts_afresh(staging / index, (folder / index).parent)
    new = _files_in(staging)
    sets = set(filter(None, map(_set_of, new)))
    outdated = [
        file
        for parent in {each[0] for each in sets}
        for file in (parent / each.name for each in (folder / parent).glob("*safetensors*"))
        if _set_of(file) in sets and file not in new
    ]
    # The numbered weight files can be moved first, since nothing reads them until their index is in
    # place.
    unread = [file for file in new if _PART.fullmatch(file.name) or file.name in _NOT_LOADED]
    changed = [
        file
        for file in new
        if file not in unread
        and not ((folder / file).exists() and filecmp.cmp(staging / file, folder / file, False))
    ]
    # If the switch takes several renames, an unparsable configuration keeps readers out meanwhile.
    # Deleting the configuration would not do: transformers would load the weights into its default
    # model.
    last = [file for file in new if file.name in _CONFIGURATIONS and len(changed) > 1]
    barred = [file for file in last if file.name == "config.json" or (folder / file).exists()]
    notes = {file.with_suffix(".interrupted"): file for file in barred}
    for note in notes:
        (staging / note).write_text(INTERRUPTED)
    for file in (*new, *notes):
        _flush(staging / file)
        (folder / file).parent.mkdir(parents=True, exist_ok=True)

    def move(source: Path, target: Path) -> None:
        if (staging / source).exists():
            (staging / source).replace(folder / target)
            _flush((folder / target).parent)

    def switch() -> None:
        for file in unread:
            move(file, file)
        for note, file in notes.items():
            move(note, file)
        for file in sorted(set(changed) - set(last), key=lambda file: (bool(_set_of(file)), file)):
            move(file, file)
        # Delete in an order that never exposes a broken model: a single weight file takes priority
        # over an index, and an index needs its parts.
        for file in sorted(outdated, key=lambda file: bool(_PART.fullmatch(file.name))):
            (folder / file).unlink(missing_ok=True)
        for file in last:
            move(file, file)
        shutil.rmtree(staging, ignore_errors=True)

    def switch_to_the_end() -> None:
        try:
            switch()
        except BaseException:  # such as Ctrl-C. The old model may be gone, and the new is whole.
            switch()
            raise

    return switch_to_the_end


def replace_folder(staging: Path, folder: Path) -> None:
    """`staging` becomes the checkpoint `folder`. What else users have put there stays."""
    for file in _files_in(staging):
        _flush(staging / file)
    if folder.exists():
        for file in _files_in(folder):
            is_outdated = _set_of(file) or _TRAINING_STATE.fullmatch(file.parts[0])
            if not is_outdated and not (staging / file).exists():
                (staging / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / file, staging / file)
        folder.rename(folder.with_name(_REPLACED + folder.name))
    try:
        staging.rename(folder)
        _flush(folder.parent)
    finally:
        finish_replacing_folders(folder.parent)


def finish_replacing_folders(parent: Path) -> None:
    """Cleans up after a killed save: an old checkpoint that was set aside is restored, unless the
    new one has taken its place."""
    for old in parent.glob(f"{_REPLACED}checkpoint-*"):
        folder = old.with_name(old.name.removeprefix(_REPLACED))
        if folder.exists():
            discard(old)
        else:
            old.rename(folder)


def discard(folder: str | Path, ignore_errors: bool = False) -> None:
    """As `shutil.rmtree`, but no half of the folder is ever seen under its name."""
    doomed = Path(folder).with_name("_saving-discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    with contextlib.suppress(*[OSError] * ignore_errors):
        shutil.rmtree(Path(folder).rename(doomed))
