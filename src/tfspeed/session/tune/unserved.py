"""Tell, as early as it can be told, that a script trains with a framework which cannot be tuned."""

import ast
import contextlib
import json
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path

from tfspeed.session.execute import Program

_BACKEND, _LEGACY = "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"
_ADVICE = "and tuning needs Keras 3 on TensorFlow or JAX. `tfspeed run` still speeds its input up"


def why_not(framework: str) -> str | None:
    """Return the reason, if a model of this framework cannot be tuned."""
    if framework in ("tensorflow", "jax"):
        return None
    names = {"keras-2": "Keras 2 (tf_keras)", "torch": "Keras on PyTorch"}
    return f"the script trains with {names.get(framework, f'Keras on {framework}')}, {_ADVICE}"


@dataclass(frozen=True)
class ScriptSource:
    """What a script's own file says of its framework. Nothing of it is run."""

    text: str = ""
    imports: frozenset[str] = frozenset()
    is_whole: bool = False  # whether no other code of the user's could choose another framework
    assigned: tuple[tuple[str, str], ...] = ()  # to `os.environ`, at the top level

    @classmethod
    def of(cls, program: Program) -> "ScriptSource":
        path = Path(program.target)
        if program.is_module or path.suffix != ".py" or not path.is_file():
            return cls()
        try:
            tree = ast.parse(text := path.read_text(encoding="utf-8-sig"))
        except (OSError, SyntaxError, ValueError):
            return cls()  # It is for Python to report.
        imports = frozenset(name.partition(".")[0] for node in ast.walk(tree) for name in _imported(node))
        beside = (path.resolve().with_name(name + ending) for name in imports for ending in ("", ".py"))
        assigned = tuple(filter(None, map(_assigned, tree.body)))
        return cls(text, imports, not any(each.exists() for each in beside), assigned)

    def why_not_before_running(self) -> str | None:
        if not self.is_whole or "set_backend" in self.text:
            return None
        if "keras" not in self.imports:
            is_legacy = "tensorflow" in self.imports and self._variable(_LEGACY) in ("1", "true", "True")
            if is_legacy or ("tf_keras" in self.imports and "tensorflow" not in self.imports):
                return why_not("keras-2")
            if "tf_keras" in self.imports:
                return (
                    None if "tf.keras" in self.text or "tensorflow.keras" in self.text else why_not("keras-2")
                )
        backend = self._variable(_BACKEND)
        return None if backend is None else why_not(backend or _configured_backend())

    def why_not_once_imported(self, library: str) -> str | None:
        """Call this as the import of "keras" or "tf_keras" ends."""
        if library == "keras":
            return None if "set_backend" in self.text else why_not(sys.modules["keras"].backend.backend())
        # A library may import Keras 2 for itself, in a script that trains with Keras 3.
        return why_not("keras-2") if "keras" not in self.imports and _is_imported_by_the_user() else None

    def _variable(self, name: str) -> str | None:
        """Return the variable's value in the script, or None if only running it would tell."""
        values = [value for key, value in self.assigned if key == name]
        if self.text.count(name) != len(values) or len(values) > 1:
            return None
        return values[0] if values else os.environ.get(name, "")


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module else []


def _assigned(statement: ast.stmt) -> tuple[str, str] | None:
    match statement:
        case ast.Assign([ast.Subscript(holder, ast.Constant(str(key)))], ast.Constant(str(value))) if (
            ast.unparse(holder).endswith("environ")
        ):
            return key, value
    return None


def _configured_backend() -> str:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
        return str(json.loads(path.read_bytes())["backend"])
    return "tensorflow"


def _is_imported_by_the_user() -> bool:
    """Return whether the user's code has asked for the import under way, itself or through `tf.keras`."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("tfspeed", "importlib", "_frozen_importlib", "tensorflow", "tf_keras"):
            return not frame.f_code.co_filename.startswith(sysconfig.get_path("purelib"))
    return False
