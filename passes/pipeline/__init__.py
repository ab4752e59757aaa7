"""Partitioning a function that is annotated on meshes with different devices.

A *stage* is a set of devices. Each op gets a stage (`flattening`, `anchors`, `placement`), and the
ops of a stage are grouped into *tasks* (`reordering`, `grouping`). The ordinary solver sees one
stage at a time, as a function that calls its tasks (`projection`, `ends`, `solving`). `merging`
joins those functions again, and `driver` and `schedules` turn the result into per-device code.
"""
