"""The autograder zip that Gradescope takes, and the program that runs inside it."""
