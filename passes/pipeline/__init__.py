"""Partitioning a function that is annotated on meshes with different devices.

A *stage* is the part of such a function that one set of devices runs. There are four steps:

1. `assigning` is the pass `mesh-assign-stages`. Each op gets a stage (`flattening`, `anchors`,
   `placement`), and the ops of a stage become *tasks* (`reordering`, `grouping`, `tasks`).
2. The ordinary solver sees one stage at a time, as a function that calls its tasks (`assignment`,
   `projection`, `ends`, `turns`, `stage_solving`). `merging` joins those functions again.
3. `mesh-localize` verifies the result (`checking`) and writes the per-device `driver`.
4. `scheduling` is the pass `mesh-schedule-stages`. It rewrites the driver's loops by their
   `tables` (`rounds`, `stacking`).

Before all that, a plan may cut stacked layers into runs (`layer_stacks`, `unstacking`).
"""
