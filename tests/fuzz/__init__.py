"""Seeded random PyTorch programs, checked against eager. Run `python -m tests.fuzz --help`.

`rules` lists the statements that can be written, `blanks` fills them in, `referee` refuses those
that are ill defined or sensitive to rounding, and `generate` puts the three together. `trial`
compares one program with eager, `reduce` shortens one that fails, and `campaign` runs many.
"""
