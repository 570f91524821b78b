"""Local SGD: when replicas sync, what travels, and how it is applied.

`halves.py` is the sync of one fragment: `propose` makes a replica's change, and `absorb` takes in
the replicas' mean. Only what carries the change between them differs. `mesh.py` does that with
collectives, for a step and for `whole_round`, and `ampgrad.elastic` with messages.

`periods.py`, `timetable.py` and `clock.py` decide when, and `fragments.py` what.
"""
