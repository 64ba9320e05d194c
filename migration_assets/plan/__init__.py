"""Decides what each target table is, and how rows reach it. It changes nothing.

`discovery` finds the tables, and `survey` reads both sides and calls `planner` for each target.
The planner maps types and keys (`mapping`), alters a table that exists (`definitions`,
`schema_evolution`) and chooses `routes`. `cdc` and `transforms` add the options of those names.
"""
