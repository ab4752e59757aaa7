"""A resharding as data."""

from dataclasses import dataclass, field
from fractions import Fraction

from mesh_dialect.resharding.box_exchange import BoxExchange
from mesh_dialect.sharding.mesh import Axes, Shape
from mesh_dialect.sharding.sharding import Sharding

DimensionAxes = tuple[tuple[int, Axes], ...]


@dataclass(frozen=True)
class Step:
    """One move. `name` is a mesh collective's, or one of these:

    - `realign`: tiles along `dimension` change their length, as padding comes or goes. Devices
      `shift` the rows at their edges along `axes` where the tiles do not nest.
    - `exchange`: each device gets the boxes that it lacks, by one permute for each round.
    - `to_partial`: `axes` become partial, by filling in the neutral element. Nothing is sent.
    - `reshape`: the same tile seen in another shape, around unsplit factors. Nothing is sent.
    """

    name: str
    axes: Axes
    """The group, in order."""
    shape: Shape
    """The global shape after the step."""
    sharding: Sharding
    """The sharding after the step."""
    tile: Shape
    """The local shape after the step."""
    bytes_sent: Fraction = Fraction(0)
    collectives: int = 0
    cuts: DimensionAxes = ()
    """The minor axes that dimensions gain."""
    joins: DimensionAxes = ()
    """The minor axes that dimensions lose."""
    target_axes: Axes = ()
    dimension: int = 0
    exchange: BoxExchange | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Plan:
    """With `?` sizes, the figures are for a dimension of 1024 and a mesh axis of 2."""

    steps: tuple[Step, ...]
    peak_bytes: int
    """The largest local buffer, input and output included."""
    seconds: float | None
    """None without a machine, unless the mesh gives bandwidths."""

    @property
    def bytes_sent(self) -> Fraction:
        """Per device."""
        return sum((step.bytes_sent for step in self.steps), Fraction(0))

    @property
    def collectives(self) -> int:
        return sum(step.collectives for step in self.steps)

    def __str__(self) -> str:
        return "\n".join(
            f"{step.name} [{', '.join(map(str, step.axes))}] -> {step.sharding}: "
            f"{step.bytes_sent} bytes"
            for step in self.steps
        )
