"""Sweeps: many runs of one experiment. Those that are alike train in one pass, under `vmap`.

`search` drives it all: `grid` lists the runs, and `grouping` decides which may train together.
The loop of such a `group` runs its models as one `stack`, moves them with `updates` and counts in
`tallies`. `together` then hands each lab its share, and `result` is what the user gets.
"""
