"""Show which exercises you have solved."""

import argparse


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="gradclinic progress", description=__doc__).parse_args(argv)
    from gradclinic import progress

    progress()
    return 0
