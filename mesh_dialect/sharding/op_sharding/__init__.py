"""XLA's OpSharding, wrapped together with the global ids of its devices."""

from mesh_dialect.sharding.op_sharding.proto import OpShardingProto, ShardingType
from mesh_dialect.sharding.op_sharding.wrapper import OpSharding, get_op_sharding

__all__ = ["OpSharding", "OpShardingProto", "ShardingType", "get_op_sharding"]
