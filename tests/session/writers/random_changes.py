"""Makes seeded random changes in this folder, and prints each outcome and what it then sees."""

import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["out", "log", "old", "new", "near", "far"]
HERE = os.getcwd()


def write(path, mode):
    with open(path, mode) as file:
        file.write("written")
        return file.name


def within(folder, work):
    os.chdir(folder)
    try:
        return os.getcwd(), work()
    finally:
        os.chdir(HERE)


CHANGES = {
    **{mode: lambda a, _, mode=mode: write(a, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda a, _: Path(a).read_text(),
    "list": lambda a, _: sorted((e.path, e.is_dir(), e.is_symlink()) for e in os.scandir(a)),
    "resolve": lambda a, _: os.path.realpath(a),
    "chdir": lambda a, _: within(a, lambda: write("log", "a")),
    "makedirs": lambda a, _: os.makedirs(a),
    "remove": lambda a, _: os.remove(a),
    "rmdir": lambda a, _: os.rmdir(a),
    "rmtree": lambda a, _: shutil.rmtree(a),
    "truncate": lambda a, _: os.truncate(a, 2),
    "chmod": lambda a, _: os.chmod(a, 0o750),
    "touch": lambda a, _: Path(a).touch(),
    "replace": os.replace,
    "copy": shutil.copy2,
    "symlink": lambda a, b: os.symlink(os.path.abspath(a), b),
}


def seen(top):
    for parent, folders, files in sorted(os.walk(top)):
        for path in sorted(Path(parent, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()
            yield str(path), oct(path.lstat().st_mode), content


for case in sorted(os.listdir()):
    generator = random.Random(case)
    for _ in range(int(sys.argv[1])):
        name = generator.choice(list(CHANGES))
        paths = [
            os.path.join(
                generator.choice(["", HERE]),
                case,
                *generator.choices(NAMES, k=generator.choice([1, 1, 2, 3])),
            )
            for _ in range(2)
        ]
        try:
            outcome = CHANGES[name](*paths)
        except OSError as error:
            outcome = type(error).__name__
        print(name, paths, outcome)
    print(*seen(case), sep="\n")
