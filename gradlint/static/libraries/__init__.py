"""What the interpreter knows of code outside the project. `registry` finds every module here that has `LIBRARIES`."""
