"""What random programs are made of. To cover another operator, add a row.

A row is a line of Python with blanks, which `blanks.Blanks` defines. Rows need not fit every shape
or dtype: a statement that raises, or that the referee refuses, is drawn again.
"""

# Tables of expressions. A blank named after one of them, such as {view}, takes one of its rows.
EXPRESSIONS = {
    "view": (
        "{x}[{at}{span}]",
        "{x}[{at}{span}]",
        "{x}[{at}{k}:]",
        "{x}[{at}{i}]",
        "{x}.narrow({d}, {i}, 1)",
        "{x}.transpose({d}, {e})",
        "{x}.permute({order})",
        "{x}.reshape(-1)",
        "{x}.view({reshaped})",
        "{x}.unflatten({d}, (-1, 2))",
        "{x}.unsqueeze({d})",
        "{x}.squeeze()",
        "{x}.narrow({d}, {i}, 1).expand({shape})",
        "{x}.expand(2, {shape})",
        "{x}.diagonal({diagonal})",
        "{x}.unfold({d}, 2, {step})",
        "{x}.as_strided({window})",
        "{x}.chunk(2, {d})[1]",
        "{x}.detach()",
    ),
    # Temporaries of x's shape that read x at other positions: a race if fused with a write to x.
    "moved": (
        "{x}.flip({d})",
        "{x}.flip({d}, {e})",
        "{x}.roll({k}, {d})",
        "{x}.roll(-1, {d})",
        "{x}.transpose({d}, {e}).clone()",
        "({x}.mT + {c})",
        "({x}.narrow({d}, {i}, 1) * {c})",
        "{x}.amax({d}, keepdim=True)",
        "{x}.sum({d}, keepdim=True)",
        "{x}.index_select({d}, {shuffle})",
        "{x}.gather({d}, {x}.long() % {n})",
        "torch.cat([-{x}[{at}{half}:], {x}[{at}:{half}]], {d})",
        "torch.stack([-{x}[..., 1::2], {x}[..., ::2]], -1).flatten(-2)",
        "torch.nn.functional.pad({x}[..., 1:], (0, 1))",
    ),
    "pointwise": (
        "{x} + {y}",
        "{x} * {y}",
        "{x} * {c} - {y}",
        "{x} * 1",
        "-{x}",
        "{x}.abs()",
        "{x}.relu()",
        "{x}.clamp(-2, 3)",
        "torch.maximum({x}, {y})",
        "torch.where({mask}, {x}, {y})",
        "{x} > {y}",
        "{x} ^ {y}",
        "{x}.long() // 3",
        "{x}.int() % 3",
        "{x}.to({dtype})",
        "{x}.tanh()",
        "{x}.sigmoid() * {y}",
        "torch.full_like({x}, {c})",
    ),
    "reduction": (
        "{x}.sum()",
        "{x}.sum({dims}, keepdim={flag})",
        "{x}.mean({dims}, keepdim={flag})",
        "{x}.amax({dims}, keepdim={flag})",
        "{x}.argmax({d}, keepdim={flag})",
        "({x} > 2).any({d}, keepdim={flag})",
        "({x} * {y}).sum({d})",
        "{x}.cumsum({d})",
        "{x}.softmax({d})",
    ),
    "mask": ("{x} > {c}", "{y} < 0", "{moved} > {x}"),
}

VIEWS = (
    *["{new} = {view}"] * 8,
    "{new} = {x}",
    "{new} = {x}.contiguous()",
    "{new}, {new2} = {x}.chunk(2, {d})",
)

VALUES = (
    *["{new} = {pointwise}"] * 6,
    *["{new} = {reduction}"] * 4,
    *["{new} = {moved}"] * 2,
    *["{new} = {x}.clone()"] * 2,
    "{new} = {x} + {moved}",
    "{new} = {x}.index_select({d}, {rows})",
    "{new} = {x}[{at}{rows}]",
    "{new} = {x}.gather({d}, {picks})",
    "{new} = torch.cat([{x}, {like:{x}[{at}{span}]}], {d})",
    "{new} = torch.cat([{pointwise}, {x}], {d})",
    "{new} = torch.stack([{x}, {like:{x}}], {d})",
    "{new} = torch.nn.functional.pad({x}, (1, 2), value={c})",
    "{new} = {x} @ {square}",
    "{new}, {new2} = torch._foreach_mul([{x}, {other}], {c})",
)

FUNCTIONAL_SCATTERS = (
    "{new} = {x}.slice_scatter({like:{x}[{at}{i}::{step}]}, {d}, {i}, None, {step})",
    "{new} = {x}.select_scatter({like:{x}[{at}{i}]}, {d}, {i})",
    "{new} = {x}.diagonal_scatter({like:{x}.diagonal({diagonal})}, {diagonal})",
    "{new} = {x}.clone().as_strided_scatter({like:{x}.as_strided({window})}, {window})",
    "{new} = {x}.index_add({d}, {rows}, {like:{x}[{at}{rows}]})",
    "{new} = {x}.index_fill({d}, {rows}, {c})",
    "{new} = {x}.scatter({d}, {distinct_picks}, {like:{distinct_picks}})",
)

UPDATES = (
    "{x}.add_({y})",
    "{x}.sub_({y}, alpha=2)",
    "{x}.mul_({c})",
    "{x}.mul_({y})",
    "{x}.addcmul_({y}, {like:{x}})",
    "{x}.neg_()",
    "{x}.clamp_(-2, 3)",
    "{x}.logical_not_()",
    "{x}.tanh_()",
    "{x}.fill_({c})",
    "{x}.zero_()",
    "{x}.copy_({y})",
    "{x}.copy_({pointwise})",
    "{x}.masked_fill_({mask}, {c})",
    "{x}[{at}{span}] = {like:{x}[{at}{span}]}",
    "{view}.add_({c})",
    "{view}.copy_({like:{view}})",
    "{view}.mul_({like:{view}})",
)

WRITE_BACKS = (
    *["{x}.copy_({moved})"] * 3,
    *["{x}.add_({moved})"] * 2,
    "{x}.copy_({x} * {y} + {moved})",
    "{x}[{at}{k}:] = {x}[{at}:-{k}].clone()",
    "{x}[{at}:-{k}] += {x}[{at}{k}:] * {c}",
    "{x}[{at}:{half}] = {x}[{at}-{half}:].flip({d})",
    "{x}[{at}:{half}].add_({x}[{at}-{half}:])",
    "{x}[{at}1::2] += {x}[{at}:-1:2]",
    "{x}[{at}1:-1:2] = {x}[{at}:-2:2] + {x}[{at}2::2]",
    "{x}[{at}:-1:2], {x}[{at}1::2] = {x}[{at}1::2] + 1, {x}[{at}:-1:2] - 1",
    "{x}[{at}{i}] = {x}.sum({d})",
    "{x}.copy_({x}.softmax({d}))",
    "{x}.div_({x}.abs().amax({d}, keepdim=True) + 1)",
    "{x}.mul_(({x}.square().mean({d}, keepdim=True) + 1).rsqrt())",
)

# Only updates that commute may use indices that repeat.
INDEXED_UPDATES = (
    "{x}.scatter_({d}, {distinct_picks}, {like:{distinct_picks}})",
    "{x}.scatter_({d}, {picks}, {c})",
    "{x}.scatter_add_({d}, {picks}, {like:{picks}})",
    "{x}.scatter_add_({d}, {x}.long() % {n}, {x}.clone())",
    "{x}.scatter_reduce_({d}, {picks}, {like:{picks}}, {combiner}, include_self={flag})",
    "{x}[{at}{distinct_rows}] = {like:{x}[{at}{distinct_rows}]}",
    "{x}[{at}{shuffle}] = {x} + {c}",
    "{x}[{at}{rows}] = {x}[{at}{rows}] * 2 + 1",
    "{x}.movedim({d}, 0).index_put_(({rows},), {like:{x}.movedim({d}, 0)[{rows}]}, True)",
    "{x}.index_add_({d}, {rows}, {like:{x}[{at}{rows}]})",
    "{x}.index_add_({d}, {rows}, {x}.index_select({d}, {rows}))",
    "{x}.index_copy_({d}, {distinct_rows}, {like:{x}[{at}{distinct_rows}]})",
    "{x}.index_fill_({d}, {rows}, {c})",
)

LIBRARY_UPDATES = (
    "{x}.addmm_({like:{x}}, {square})",
    "{x}.copy_({x} @ {square})",
    "torch._foreach_mul_([{x}, {other}], {c})",
    "torch._foreach_add_([{x}, {other}], [{like:{x}}, {like:{other}}], alpha={c})",
    "torch._foreach_add_([{x}, {twin}], [{twin}.flip({d}), {x} * {c}])",
    "torch._foreach_copy_([{x}, {twin}], torch._foreach_neg([{twin}, {x}]))",
    "torch.ops.fuzz.axpy({x}, {y}, {c})",
    "torch.ops.fuzz.axpy({view}, {like:{view}}, {c})",
    "torch.ops.fuzz.mirror_into({x}, {x}.clone())",
)

# The sign of a zero is not pinned down, so no row turns a float's sign bit into a value.
DTYPE_VIEWS = (
    "{new} = {float32}.view(torch.int32) >> 23 & 255",
    "{new} = {int64}.view(torch.int32)",
    "{float32}.view(torch.int32).bitwise_xor_(-(2**31))",
    "{float32}.view(torch.int32).copy_({like:{x}}.view(torch.int32))",
    "torch.ops.fuzz.axpy({int64}.view(torch.int32)[..., ::2], {like:{x}}.int(), 1)",
)

# Each is followed, some statements later, by a wait for each future.
COLLECTIVES = (
    "{future} = c10d.all_reduce({dense}, {reduce_op}, {group}.group_name)",
    "{future} = c10d.all_reduce(({pointwise}).contiguous(), {reduce_op}, {group}.group_name)",
    "{future} = c10d.all_reduce({dense}.clamp(-2, 2), 'product', {group}.group_name)",
    "{future} = c10d.all_reduce({float32}.contiguous(), 'avg', {group}.group_name)",
    "{future} = c10d.all_gather_into_tensor({dense}, {members}, {group}.group_name)",
    "{future} = c10d.reduce_scatter_tensor({divisible}, {reduce_op}, {members}, "
    "{group}.group_name)",
    "{future} = c10d.all_to_all_single({divisible}, {splits}, {splits}, {group}.group_name)",
    "{future} = c10d.all_to_all_single({dense}, {uneven_splits}, world.group_name)",
    "{future} = c10d.broadcast({dense}, {root}, {group}.group_name)",
    "{future}, {future2} = c10d.all_reduce_coalesced([{dense}, {dense2}], {reduce_op}, "
    "{group}.group_name)",
    "{future}, {future2} = c10d.all_gather_into_tensor_coalesced([{dense}, {dense2}], {members}, "
    "{group}.group_name)",
    "{future}, {future2} = c10d.reduce_scatter_tensor_coalesced([{divisible}, {divisible} * 2], "
    "{reduce_op}, {members}, {group}.group_name)",
)

# In-place collectives have two spellings. AOTAutograd refuses this one...
IN_PLACE_COLLECTIVES = (
    *["{future} = c10d.all_reduce_({dense}, {reduce_op}, {group}.group_name)"] * 2,
    "{future} = c10d.broadcast_({dense}, {root}, {group}.group_name)",
    "{future}, {future2} = c10d.all_reduce_coalesced_([{dense}, {dense2}], {reduce_op}, "
    "{group}.group_name)",
)

# ... and make_fx loses the wait of this one.
BLOCKING_COLLECTIVES = (
    *["dist.all_reduce({dense}, dist.ReduceOp.{ReduceOp}, group={group})"] * 3,
    "dist.all_gather_into_tensor({divisible}, {share}, group={group})",
    "dist.reduce_scatter_tensor({divisible}, torch.cat([{divisible}] * {members}), group={group})",
    "dist.all_to_all_single({divisible}, {divisible} * {c}, group={group})",
)

# How often each table is drawn from.
WEIGHTS = {
    VIEWS: 5,
    VALUES: 6,
    FUNCTIONAL_SCATTERS: 1.5,
    UPDATES: 4,
    WRITE_BACKS: 4,
    INDEXED_UPDATES: 2.5,
    LIBRARY_UPDATES: 1.5,
}
