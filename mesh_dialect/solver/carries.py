"""Taking the tensors that a loop never changes out of its carried values."""

from xdsl.ir import Operation

from mesh_dialect.descriptions.control import links_of


def bypass_unchanged_carries(loop: Operation) -> None:
    """Uses of a tensor that every trip hands on read it from outside, to be resharded there."""
    links = links_of(loop) or []
    for link in links:
        if len(link.sources) != 2:
            continue
        (_, entry), (terminator, place) = link.sources
        aliases = list(link.targets)
        handovers = [link.sources[1]]
        for other in links:  # scf.while passes a value through both of its regions.
            (op, index), *rest = other.sources
            if not rest and op.operands[index] in link.targets:
                aliases += other.targets
                handovers.append((op, index))
        same_types = all(alias.type == loop.operands[entry].type for alias in aliases)
        if same_types and terminator.operands[place] in aliases:
            for alias in aliases:
                for use in list(alias.uses):
                    if (use.operation, use.index) not in handovers:
                        use.operation.operands[use.index] = loop.operands[entry]
