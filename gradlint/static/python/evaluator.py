"""The state, with the three functions through which evaluation recurses."""

from __future__ import annotations

from gradlint.static.python import calls, expressions, statements
from gradlint.static.python.state import Frame, State
from gradlint.static.python.values import Constant, Scope


class Evaluator(State):
    evaluate = expressions.evaluate
    execute = statements.execute
    call = calls.call

    def run_script(self) -> Scope:
        """Run the file as `__main__`. Returns its variables."""
        scope = self.scopes[self.file.path] = Scope(self.file, None, 0)
        scope.slots["__name__"] = Constant("__main__")
        self.frame = Frame(scope)
        self.execute(self.file.module.body)
        return scope
