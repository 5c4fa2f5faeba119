"""The PTX emulator: the mistakes it catches, and schedules that only it can force."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from tests import _on_cpu
from tests.kernels import test_attention, test_backward
from tests.support.inputs import attention_inputs, cotangents_for

pytestmark = pytest.mark.usefixtures("emulator")

# %operand and %result point at the arrays, and %own at the thread's word of the result.
KERNEL = """.shared .align 1024 .b8 buffer[1024];
.shared .align 8 .b64 barrier;
.const .align 4 .u32 table[3] = {7, 8, 9};
.entry test(.param .u64 operand, .param .u64 result) {
.reg .pred p, q; .reg .b16 h, i; .reg .b32 a, b, c, d; .reg .b64 %operand, %result, %own, wide;
.local .align 4 .b8 spill[8];
ld.param.u64 %operand, [operand]; ld.param.u64 %result, [result];
mad.wide.u32 %own, %tid.x, 4, %result;
BODY
}"""
FIRST_LINE = KERNEL[: KERNEL.index("BODY")].count("\n") + 1
WORDS = np.arange(100, 132, dtype=np.uint32)
LANES = np.arange(32)
GARBAGE = 0xFFFFFFFF
BULK_LOAD = """mbarrier.init.shared.b64 [barrier], 1;
mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {expected};
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [buffer], [%operand], 16, [barrier];"""
WAIT = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [barrier], 0; @!p bra WAIT;"


def run(body, operand=WORDS, also_allowed=(), words=32, **shape):
    result = np.zeros(words, np.uint32)
    _on_cpu.run_ptx(KERNEL.replace("BODY", body), [operand], [result, *also_allowed], **shape)
    return result


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 a, [%operand+128];", "global read of 4 bytes .* outside the call's"),
        ("st.global.u32 [%own+4], 0;", "global write of 4 bytes .* outside the call's"),
        ("st.global.u32 [%operand], 0;", "in a read-only operand"),
        ("ld.shared.u32 a, [buffer+2048];", "shared access of 4 bytes"),
        ("ld.local.u32 a, [spill+8];", "local access of 4 bytes"),
        ("ld.shared.v4.u32 {a, b, c, d}, [buffer+8];", "misaligned access"),
        ("mbarrier.arrive.shared.b64 _, [barrier];", "not initialised"),
        ("frobnicate.b32 a, b;", "unknown instruction"),
        ("add.cc.u32 a, b, c;", "unknown instruction modifier .cc"),
    ],
)
def test_a_mistake_is_reported_with_its_line(body, message):
    with pytest.raises(_on_cpu.Fault, match=message) as fault:
        run(body)
    assert f"PTX line {FIRST_LINE}: {body[:-1]}" in str(fault.value)


@pytest.mark.parametrize(
    ("body", "threads", "wait"),
    [
        ("bar.sync 3, 96;", 64, "warp 1, lanes 0xffffffff wait for a named barrier 0x3"),
        (BULK_LOAD.format(expected=32) + WAIT, 1, "warp 0, lanes 0x1 wait for the mbarrier"),
        (
            "SPIN: ld.acquire.gpu.u32 a, [%result]; setp.eq.u32 p, a, 0; @p bra SPIN;",
            32,
            "wait for a change in memory",
        ),
        (
            "elect.sync a|p, -1; @p bra ALONE; bar.sync 0; ret; ALONE: bar.warp.sync -1;",
            32,
            "lanes 0x1 wait for the lanes 0xfffffffe",
        ),
    ],
    ids=["named-barrier", "mbarrier", "spin", "lanes"],
)
def test_a_deadlock_says_what_each_warp_waits_for(body, threads, wait):
    with pytest.raises(_on_cpu.Fault, match=f"(?s)deadlock.*{re.escape(wait)}"):
        run(body, threads=threads)


@pytest.mark.parametrize(("row", "base"), [(3, 5), (1, 2**32 - 1), (-1, 7), (2**31 - 1, 2**40 - 9)])
def test_a_carry_joins_the_halves_of_a_wide_sum(row, base):
    body = f"""mov.b64 wide, {base}; mov.b64 {{a, b}}, wide; mov.b32 c, {row};
    mad.lo.cc.s32 a, c, 256, a; madc.hi.s32 b, c, 256, b; st.global.v2.u32 [%result], {{a, b}};"""
    assert run(body, threads=1).view(np.int64)[0] == base + 256 * row


@pytest.mark.parametrize(
    ("copy", "wait"),
    [
        (BULK_LOAD.format(expected=16), WAIT),
        (
            "cp.async.cg.shared.global [buffer], [%operand], 16; cp.async.commit_group;",
            "cp.async.wait_group 0;",
        ),
    ],
    ids=["bulk", "cp.async"],
)
def test_a_copy_gives_garbage_until_it_is_waited_for(copy, wait):
    body = f"""st.shared.u32 [buffer], 0; {copy} ld.shared.u32 a, [buffer];
    {wait} ld.shared.u32 b, [buffer]; st.global.v2.u32 [%result], {{a, b}};"""
    assert list(run(body, threads=1)[:2]) == [GARBAGE, WORDS[0]]


def test_a_product_reads_and_writes_at_its_wait():
    body = """.reg .f32 s<4>; mov.f32 s0, 5.0; mov.b32 a, 0x3c003c00;
    cvt.u64.u32 wide, buffer; shr.u64 wide, wide, 4;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {s0, s1, s2, s3}, {a, a, a, a}, wide,
        1, 1, 1, 0;
    wgmma.commit_group.sync.aligned;
    mov.f32 b, s0; st.shared.v4.u32 [buffer], {a, a, a, a};
    wgmma.wait_group.sync.aligned 0;
    setp.eq.u32 p, %tid.x, 0; @p st.global.v2.f32 [%result], {b, s0};"""
    assert list(run(body).view(np.float32)[:2]) == [5, 5 + 16]


def test_blocks_that_wait_for_later_ones_finish_only_if_all_fit(emulator):
    body = """red.global.add.u32 [%result], 1;
    SPIN: ld.acquire.gpu.global.u32 a, [%result]; setp.lt.u32 p, a, 8192; @p bra SPIN;"""
    assert run(body, blocks=8, threads=1024)[0] == 8192
    emulator(num_sms=1)
    with pytest.raises(_on_cpu.Fault, match="deadlock"):
        run(body, blocks=8, threads=1024)


def test_the_seed_decides_the_order_of_warps(emulator):
    def order(seed):
        emulator(seed=seed)
        body = "atom.global.add.u32 a, [%result+1024], 1; st.global.u32 [%own], a;"
        return tuple(run(body, words=257, threads=256))

    assert order(1) == order(1) != order(2)


# Each leaves its outcome in `d`. The kernels themselves are the test of the instructions they use.
INSTRUCTIONS = {
    "mul.hi.u32 d, 0xD2511F53, 0x80000001;": 0xD2511F53 * 0x80000001 >> 32,
    "mul.hi.s32 d, -2, 3;": GARBAGE,
    "mul.hi.u64 wide, -1, 5; cvt.u32.u64 d, wide;": 4,
    "rem.s32 d, -7, 3; abs.s32 d, d;": 1,
    "lop3.b32 d, 0xf0, 0xcc, 0xaa, 0x96;": 0x96,
    "prmt.b32 d, 0x33221180, 0x77665544, 0x8531;": 0xFF553311,
    "shf.l.wrap.b32 d, 0x80000000, 1, 33;": 3,
    "shf.r.clamp.b32 d, 1, 2, 40;": 2,
    "shr.s32 d, -8, 40;": GARBAGE,
    "bfe.s32 d, 0xf00, 8, 4;": GARBAGE,
    "bfe.u32 d, 0xabcd, 4, 8;": 0xBC,
    "bmsk.clamp.b32 d, 4, 8;": 0xFF0,
    "bfind.s32 d, -5;": 2,
    "clz.b32 a, 0x100; popc.b64 b, -1; add.u32 d, a, b;": 23 + 64,
    "tanh.approx.f32 d, 0f42c80000;": 0x3F800000,
    "rcp.approx.ftz.f32 d, 4.0;": 0x3E800000,
    "ex2.approx.f32 d, -149.0;": 1,
    "ex2.approx.ftz.f32 d, -149.0;": 0,
    "add.rp.f32 d, 1.0, 0f00800000;": 0x3F800001,
    "add.sat.f32 d, 1.0, 2.0;": 0x3F800000,
    "max.f32 d, 0f7fc00000, 1.0;": 0x3F800000,
    "max.NaN.f32 d, 0f7fc00000, 1.0;": 0x7FFFFFFF,
    "fma.rn.f16x2 d, 0x40003c00, 0x42004200, 0x3c003c00;": 0x47004400,
    "fma.rn.relu.bf16x2 d, 0x4000bf80, 0x40004000, 0;": 0x40800000,
    "set.lt.u32.f16x2 d, 0x3c004200, 0x40004000;": 0xFFFF0000,
    "set.gtu.f32.f32 d, 0f7fc00000, 1.0;": 0x3F800000,
    "setp.lt.bf16x2 p|q, 0x3f804040, 0x40004000; selp.u32 a, 1, 0, p; selp.u32 d, a, 7, q;": 0,
    "setp.eq.u32 q, 0, 1; setp.lt.and.s32 p, -1, 0, !q; selp.u32 d, 1, 0, p;": 1,
    "cvt.rz.f16x2.f32 d, 70000.0, 1.0009;": 0x7BFF3C00,
    "cvt.rn.f16x2.f32 d, 65520.0, 0f33c00000;": 0x7C000002,
    "cvt.rni.s32.f32 d, 2.5;": 2,
    "cvt.rzi.u32.f32 d, -3.0;": 0,
    "cvt.rn.f32.u32 d, 0xffffffff;": 0x4F800000,
    "cvt.sat.u8.s32 d, 300;": 255,
    "cvt.s32.s8 d, 0x1ff;": GARBAGE,
    "mov.b32 {h, i}, 0x12345678; mov.b32 d, {i, h};": 0x56781234,
    "ld.const.u32 d, [table+8];": 9,
    "st.local.u32 [spill+4], %laneid; cvta.local.u64 wide, spill; ld.u32 d, [wide+4];": LANES,
    "st.shared.u8 [buffer], 0x80; ld.shared.s8 d, [buffer];": 0xFFFFFF80,
    "st.shared.u32 [buffer], 0; atom.shared.max.s32 d, [buffer], %laneid;": (LANES - 1).clip(0),
    "red.global.add.v2.f32 [%result], {0.5, 1.0}; ld.global.u32 d, [%result+4];": 0x42000000,
    "cp.async.ca.shared.global [buffer], [%operand], 8, 4; cp.async.wait_all;"
    "ld.shared.v2.u32 {a, b}, [buffer]; add.u32 d, a, b;": WORDS[0],
    "shfl.sync.down.b32 d, %laneid, 1, 0x181f, -1;": LANES + (LANES % 8 < 7),
    "shr.u32 a, %laneid, 3; match.any.sync.b32 d, a, -1;": 0xFF << LANES // 8 * 8,
    "redux.sync.add.u32 d, %laneid, -1;": LANES.sum(),
    "setp.lt.u32 p, %laneid, 5; bar.red.popc.u32 d, 0, !p;": 27,
    "setp.lt.u32 p, %laneid, 4; mov.u32 d, 0; @p activemask.b32 d;": 15 * (LANES < 4),
    "and.b32 a, %laneid, 1; T: .branchtargets A, B; brx.idx a, T;"
    "A: mov.u32 d, 5; bra E; B: mov.u32 d, 6; E:": 5 + LANES % 2,
    "mad.lo.u32 a, %laneid, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 d, a;": (
        np.arange(64, dtype=np.uint16).reshape(8, 8).T.ravel().view(np.uint32)
    ),
    "mad.lo.u32 a, %laneid, 4, buffer; st.shared.u32 [a], %laneid;"
    "mad.lo.u32 a, %laneid, 16, buffer; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d}, [a];": LANES,
}


@pytest.mark.parametrize("body", INSTRUCTIONS)
def test_instructions(body):
    np.testing.assert_array_equal(run(body + "st.global.u32 [%own], d;"), INSTRUCTIONS[body])


def tensor_map(array, box, swizzle):
    storage = np.zeros(192, np.uint8)
    aligned = storage[-storage.ctypes.data % 64 :][:128]
    _on_cpu.write_tensor_map(aligned, array, box, swizzle)
    return aligned


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_a_box_is_swizzled_and_padded_with_zeros(span, dtype):
    rows = 1024 // span
    array = np.random.default_rng(0).integers(1, 255, (rows, 2 * span), np.uint8)
    columns = span // np.dtype(dtype).itemsize
    body = f"""mbarrier.init.shared.b64 [barrier], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 1024;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [buffer], [%operand, {{{columns}, -1}}], [barrier]; {WAIT}
    cp.async.bulk.global.shared::cta.bulk_group [%result], [buffer], 1024;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    operand = tensor_map(array.view(dtype), (rows, columns), span)
    lines = run(body, operand, [array], words=256, threads=1).view(np.uint8).reshape(8, 8, 16)
    unswizzled = [line[np.arange(8) ^ index % (span // 16)] for index, line in enumerate(lines)]
    expected = np.pad(array[:-1, span:], [(1, 0), (0, 0)])
    np.testing.assert_array_equal(np.reshape(unswizzled, (rows, span)), expected)


def test_a_box_is_added_only_within_its_tensor():
    array = np.ones((2, 3, 4), np.uint32)
    body = """st.shared.v4.u32 [buffer], {1, 2, 3, 4};
    cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group
        [%operand, {0, 2, 0}], [buffer];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    expected = array.copy()
    expected[0, 2] = 2, 3, 4, 5
    run(body, tensor_map(array, (1, 2, 4), 16), [array], threads=1)
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("num_sms", [1, 5])
@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_few_sms_take_many_tiles(cpu_handlers, emulator, size, num_sms):
    emulator(num_sms=num_sms)
    inputs = attention_inputs((2,), 400, 500, (4, 2), (size, size), jnp.float16)
    options = {"is_causal": True, "key_value_seq_lengths": [500, 131]}
    test_attention.check("cuda", inputs, **options)
    test_backward.check("cuda", inputs, **options)


@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_reproducible_gradients_ignore_the_order_of_warps(cpu_handlers, emulator, size):
    inputs = attention_inputs((1,), 200, 700, (2, 1), (size, size), jnp.float16)
    step = test_backward.gradients("cuda", reproducible=True)
    arguments = inputs, cotangents_for(*inputs)

    def bits(seed):
        emulator(seed=seed)
        return [np.asarray(gradient).tobytes() for gradient in step(*arguments)]

    assert bits(1) == bits(2) == bits(3)
