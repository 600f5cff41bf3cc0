"""The parts of XLA's messages that we use, with the field numbers of its .proto files.

jaxlib ships no classes for them. `protobuf` carries along every field that is not listed here.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A type in brackets is repeated. An enum is an int64, and a message that we only pass on is bytes.
_MESSAGES: dict[str, dict[int, str]] = {
    "Module": {
        3: "computations [Computation]",
        4: "host_program_shape ProgramShape",
        6: "entry_computation_id int64",
        7: "schedule Schedule",
        8: "input_output_alias bytes",
        14: "spmd_parameters_shardings [Sharding]",
        18: "buffer_donor bytes",
        19: "frontend_attributes Attributes",
    },
    "Computation": {
        1: "name string",
        2: "instructions [Instruction]",
        5: "id int64",
        6: "root_id int64",
    },
    "Instruction": {
        1: "name string",
        2: "opcode string",
        3: "shape Shape",
        7: "metadata Metadata",
        8: "literal Literal",
        9: "parameter_number int64",
        13: "tuple_index int64",
        14: "dimensions [int64]",
        17: "slice_dimensions [Slice]",
        18: "exponent_bits int64",
        19: "mantissa_bits int64",
        20: "dynamic_slice_sizes [int64]",
        21: "padding_config Padding",
        26: "channel_id int64",
        28: "custom_call_target string",
        30: "dot_dimension_numbers DotNumbers",
        35: "id int64",
        36: "operand_ids [int64]",
        37: "control_predecessor_ids [int64]",
        38: "called_computation_ids [int64]",
        40: "sharding bytes",
        43: "backend_config bytes",
        49: "replica_groups [ReplicaGroup]",
        51: "precision_config Precision",
        52: "source_target_pairs [Pair]",
        56: "constrain_layout bool",
        57: "operand_shapes_with_layout [Shape]",
        63: "comparison_direction string",
        65: "custom_call_has_side_effect bool",
        68: "frontend_attributes Attributes",
        71: "use_global_device_ids bool",
        74: "output_operand_aliasing [Aliasing]",
        77: "custom_call_api_version int64",
        87: "collective_device_list ListedGroups",
        92: "iota_collective_device_list IotaGroups",
        93: "mesh_axes_replica_group_list MeshGroups",
    },
    "Shape": {
        2: "element_type int64",
        3: "dimensions [int64]",
        4: "tuple_shapes [Shape]",
        5: "layout Layout",
        6: "is_dynamic_dimension [bool]",
    },
    "Layout": {1: "minor_to_major [int64]", 8: "memory_space int64"},
    "ProgramShape": {1: "parameters [Shape]", 2: "result Shape"},
    "Schedule": {1: "sequences [SequenceEntry]"},
    "SequenceEntry": {1: "key int64", 2: "value Sequence"},
    "Sequence": {1: "instruction_ids [int64]"},
    "Attributes": {1: "map [Attribute]"},
    "Attribute": {1: "key string", 2: "value string"},
    "Metadata": {1: "op_type bytes", 2: "op_name bytes"},
    "Literal": {
        1: "shape Shape",
        4: "s32s [int64]",
        5: "s64s [int64]",
        6: "u32s [int64]",
        7: "u64s [int64]",
        8: "float32 bytes",  # Packed numbers of a fixed size are their own bytes.
        11: "float16 bytes",
        13: "bfloat16 bytes",
    },
    "Aliasing": {1: "output_shape_index [int64]", 2: "operand_index int64"},
    "Padding": {1: "dimensions [Edges]"},
    "Edges": {1: "low int64", 2: "high int64", 3: "interior int64"},
    "Slice": {1: "start int64", 2: "limit int64", 3: "stride int64"},
    "DotNumbers": {
        1: "lhs_contracting_dimensions [int64]",
        2: "rhs_contracting_dimensions [int64]",
        3: "lhs_batch_dimensions [int64]",
        4: "rhs_batch_dimensions [int64]",
    },
    "Precision": {1: "operand_precision [int64]", 2: "algorithm int64"},
    "Pair": {1: "source int64", 2: "target int64"},
    "ReplicaGroup": {1: "replica_ids [int64]"},
    "ListedGroups": {1: "replica_groups [ReplicaGroup]"},
    "IotaGroups": {
        1: "num_replica_groups int64",
        3: "iota_reshape_dims [int64]",
        4: "iota_transpose_perm [int64]",
    },
    "MeshGroups": {1: "mesh Mesh", 2: "axes [AxisRef]"},
    "Mesh": {1: "axes [MeshAxis]", 2: "device_ids [int64]", 3: "iota_transform IotaTransform"},
    "MeshAxis": {1: "name bytes", 2: "size int64"},
    "Sharding": {14: "named NamedSharding"},
    "NamedSharding": {2: "mesh Mesh", 3: "dimensions [Split]"},
    "Split": {1: "axes [AxisRef]", 2: "is_closed bool"},
    "IotaTransform": {1: "reshape_dims [int64]", 2: "transpose_perm [int64]"},
    "AxisRef": {1: "mesh_axis_index int64", 2: "sub_axis_info SubAxis"},
    "SubAxis": {1: "pre_size int64", 2: "size int64"},
}


def _classes(*names: str) -> list[Any]:
    """In proto2, where a field that XLA wrote is written back even if it is zero."""
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in fields.items():
            field_name, written = text.split()
            kind = written.strip("[]")
            label = "LABEL_OPTIONAL" if kind == written else "LABEL_REPEATED"
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


ModuleProto, InstructionProto, ShapeProto = _classes("Module", "Instruction", "Shape")
