"""What the host launches for each op. After a change that is meant, read the diff that this leaves:

    EXPECTTEST_ACCEPT=1 pytest tests/cuda/test_plans.py

Two plans are pinned whole. Of the rest, only the buffers and the first line of each launch are, with
one line for each stage.
"""

import textwrap

from expecttest import assert_expected_inline

from tests.cuda._plans import backward_plan, forward_plan, launch_of, layer_of, plan_of
from torch_ep.backends.cuda.plans import copies
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import Topology

L, H, I, K, T = 16, 2048, 768, 8, 1024  # noqa: E741 (Qwen3-30B's experts, on one of 8 ranks)
NO_GROUP = Topology()
ONE_DOMAIN = Topology(ranks=8, local_experts=L, top_k=K, hidden=H, max_tokens=T)
TWO_DOMAINS = ONE_DOMAIN._replace(ranks=4, domains=2)
BALANCED = ONE_DOMAIN._replace(intermediate=I, spare_experts=2)
PLAIN = layer_of(L, H, I)
COPIES = {
    copies.count: C.kCount,
    copies.dispatch: C.kDispatch,
    copies.combine: C.kCombine,
    copies.combine_backward: C.kCombineBackward,
    copies.dispatch_backward: C.kDispatchBackward,
}


def wrapped(lines):
    options = {"width": 120, "subsequent_indent": "    ", "break_long_words": False, "break_on_hyphens": False}
    return "".join(f"{textwrap.fill(line, **options)}\n" for line in lines)


def whole(plan):
    return wrapped(str(plan).splitlines())


def outlines(**plans):
    lines = []
    for name, plan in plans.items():
        buffers, *stages = str(plan).split("\n\n")
        lines.append(f"{name} {buffers}".rstrip())
        lines += ["  " + "; ".join(line for line in stage.splitlines() if line[0] != " ") for stage in stages]
    return wrapped(lines)


def copying(topology):
    shapes = copies.Shapes(most_tokens=T, most_rows=T * K, row_bytes=2 * H, wide_ids=True, weight_bytes=4)
    return outlines(**{planner.__name__: plan_of(planner, op, topology, shapes) for planner, op in COPIES.items()})


def fused(topology, layer=PLAIN, tokens=T):
    arguments = topology, layer, tokens, K
    return outlines(forward=forward_plan(*arguments), backward=backward_plan(*arguments))


def test_no_group():
    assert_expected_inline(
        fused(NO_GROUP),
        """\
forward buffers: status=40 slot_keys=32768 starts=72 sorted=65536 result_slots=32768*tokens summary=36 windows=704
    counters=672 origins=32768 token_ring=62914560 activation_ring=40108032
  sort<<<32, 1024, 644>>>; plan<<<65, 128, 404>>> early; forward<<<130, 384, 232448>>> cluster=2 early; finish<<<130,
    768, 0>>> early
backward buffers: status=40 starts=72 sorted=65536 slot_keys=32768 result_slots=32768*tokens row_weights=32768
    summary=36 windows=608 counters=576 origins=32768 token_ring=297271296 carries=19070976 scalars=32768
    grad_ring=297271296 hidden_ring=222953472 weighted_ring=111476736 dot_ring=1741824
  sort<<<32, 1024, 644>>>; plan<<<65, 128, 404>>> early; backward<<<130, 384, 232448>>> cluster=2 early; finish<<<130,
    768, 0>>> early
""",
    )


def test_one_domain():
    assert_expected_inline(
        copying(ONE_DOMAIN) + fused(ONE_DOMAIN),
        """\
count buffers: slot_keys=32768
  sort<<<32, 1024, 5124>>>; barrier<<<1, 128, 0>>> early waits
  plan<<<1, 128, 1096>>>; barrier<<<1, 128, 0>>> early waits
  finish<<<1, 768, 0>>>
dispatch buffers: row_of=262144
  sort<<<32, 1024, 5124>>>; publish<<<98, 1024, 0>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<65, 128, 1096>>>; dispatch<<<130, 512, 131072>>> early; barrier<<<1, 128, 0>>> early waits
  finish<<<1, 768, 0>>>
combine buffers:
  barrier<<<1, 128, 0>>> waits
  combine<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>
combine_backward buffers: row_of=262144
  publish<<<130, 1024, 0>>>; invert<<<8, 1024, 0>>>; barrier<<<1, 128, 0>>> waits
  dispatch<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> early waits
  finish<<<1, 768, 0>>>
dispatch_backward buffers:
  barrier<<<1, 128, 0>>> waits
  combine<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>
forward buffers: slot_keys=32768 summary=36 windows=3264 counters=3232 origins=262144 row_of=262144 copy_of=32768
    copies_of_tokens=16777216 token_ring=31457280 activation_ring=21233664
  sort<<<32, 1024, 5124>>>; publish<<<98, 1024, 0>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<65, 128, 1300>>>; forward<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<130, 768, 0>>>
backward buffers: slot_keys=32768 row_weights=262144 summary=36 windows=1056 counters=1024 origins=262144 row_of=262144
    copy_of=32768 copies_of_tokens=16777216 token_ring=297271296 carries=19070976 copies_of_grads=16777216
    grad_ring=297271296 hidden_ring=222953472 weighted_ring=111476736 dot_ring=1741824
  sort<<<32, 1024, 5124>>>; publish<<<98, 1024, 0>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<65, 128, 1300>>>; backward<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<130, 768, 0>>>
""",
    )


def test_two_domains():
    assert_expected_inline(
        copying(TWO_DOMAINS) + fused(TWO_DOMAINS),
        """\
count buffers: slot_keys=65536 histograms=23552
  route<<<2, 1024, 0>>>; exchange<<<1, 128, 0>>> waits
  histogram<<<46, 1024, 512>>>; sort<<<46, 1024, 7172>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<1, 128, 1096>>>; barrier<<<1, 128, 0>>> early waits
  exchange<<<1, 128, 0>>> waits
  finish<<<1, 768, 0>>>
dispatch buffers: slot_keys=65536 histograms=23552 row_of=262144
  route<<<2, 1024, 0>>>; pack<<<130, 512, 131072>>>; exchange<<<1, 128, 0>>> waits
  histogram<<<46, 1024, 512>>>; sort<<<46, 1024, 7172>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<65, 128, 1096>>>; dispatch<<<130, 512, 131072>>> early; barrier<<<1, 128, 0>>> early waits
  exchange<<<1, 128, 0>>> waits
  finish<<<1, 768, 0>>>
combine buffers:
  route<<<2, 1024, 0>>>; exchange<<<1, 128, 0>>> waits
  barrier<<<1, 128, 0>>> waits
  combine<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>; exchange<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>
combine_backward buffers: row_of=262144
  route<<<2, 1024, 0>>>; pack<<<130, 512, 131072>>>; exchange<<<1, 128, 0>>> waits
  invert<<<8, 1024, 0>>>; barrier<<<1, 128, 0>>> waits
  dispatch<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> early waits
  exchange<<<1, 128, 0>>> waits
  finish<<<1, 768, 0>>>
dispatch_backward buffers:
  route<<<2, 1024, 0>>>; exchange<<<1, 128, 0>>> waits
  barrier<<<1, 128, 0>>> waits
  combine<<<130, 512, 131072>>>; barrier<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>; exchange<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>; finish<<<130, 768, 0>>> early
forward buffers: slot_keys=65536 histograms=23552 summary=36 windows=3264 counters=3232 origins=262144 row_of=262144
    copy_of=32768 copies_of_tokens=16777216 token_ring=31457280 activation_ring=21233664
  route<<<2, 1024, 0>>>; pack<<<130, 512, 131072>>>; exchange<<<1, 128, 0>>> waits
  histogram<<<46, 1024, 512>>>; sort<<<46, 1024, 7172>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<129, 128, 1300>>>; forward<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<130, 768, 0>>>; exchange<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>
backward buffers: slot_keys=65536 histograms=23552 row_weights=262144 summary=36 windows=1056 counters=1024
    origins=262144 row_of=262144 copy_of=32768 copies_of_tokens=16777216 token_ring=297271296 carries=19070976
    copies_of_grads=16777216 grad_ring=297271296 hidden_ring=222953472 weighted_ring=111476736 dot_ring=1741824
  route<<<2, 1024, 0>>>; pack<<<130, 512, 131072>>>; pack<<<130, 512, 131072>>>; exchange<<<1, 128, 0>>> waits
  histogram<<<46, 1024, 512>>>; sort<<<46, 1024, 7172>>> early; barrier<<<1, 128, 0>>> early waits
  plan<<<129, 128, 1300>>>; backward<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<130, 768, 0>>>; exchange<<<1, 128, 0>>> waits
  finish<<<130, 768, 0>>>; finish<<<130, 768, 0>>> early
""",
    )


def test_one_token_on_fp8_experts_that_may_be_lent():
    assert_expected_inline(
        fused(BALANCED, layer_of(L, H, I, bits=8), tokens=1),
        """\
forward buffers: slot_keys=32 loans=432 spares=9439744 summary=36 windows=3328 counters=3296 origins=262144
    row_of=262144 copy_of=32768 copies_of_tokens=8650752 token_ring=61341696 activation_ring=50135040
    token_scales=1916928 activation_scales=1566720
  sort<<<1, 128, 1540>>>; quantize<<<1, 1024, 0>>> early; balance<<<1, 128, 15016>>> early waits
  plan<<<5, 256, 1460>>>; lend<<<130, 512, 0>>> early; await_lenders<<<1, 128, 0>>> early waits
  forward_fp8<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<2, 768, 0>>>
backward buffers: slot_keys=32 loans=432 spares=9439744 row_weights=262144 summary=36 windows=1120 counters=1088
    origins=262144 row_of=262144 copy_of=32768 copies_of_tokens=16777216 token_ring=330301440 copies_of_grads=16777216
    grad_ring=330301440 hidden_ring=247726080 dot_ring=1935360
  sort<<<1, 128, 1540>>>; publish<<<1, 1024, 0>>> early; balance<<<1, 128, 15016>>> early waits
  plan<<<5, 256, 1460>>>; lend<<<130, 512, 0>>> early; await_lenders<<<1, 128, 0>>> early waits
  backward<<<130, 384, 232448>>> cluster=2 early; barrier<<<1, 128, 0>>> early waits
  finish<<<2, 768, 0>>>
""",
    )


def test_the_pulls_of_few_rows():
    layer, lines = layer_of(128, H, I), []
    for name, plan in {
        "forward": forward_plan(NO_GROUP, layer, 64, K),
        "backward": backward_plan(NO_GROUP, layer, 64, K),
        "forward among peers": forward_plan(ONE_DOMAIN, PLAIN, 64, K),
    }.items():
        fields = launch_of(plan, name.split()[0]).params["pass"]
        lines.append(f"{name}: {2 ** fields['pull_shift']} rows a ticket, {fields['opening_tickets']} in the opening")
    assert_expected_inline(
        wrapped(lines),
        """\
forward: 2 rows a ticket, 260 in the opening
backward: 4 rows a ticket, 780 in the opening
forward among peers: 4 rows a ticket, 780 in the opening
""",
    )


def test_a_whole_forward_with_adapters_on_mxfp4_experts():
    layer = layer_of(L, H, I, bits=4, ranks=(16, 0))
    assert_expected_inline(
        whole(forward_plan(NO_GROUP, layer, T, K)),
        """\
buffers: status=40 slot_keys=32768 adapters=1835008 result_slots=32768*tokens summary=36 windows=704 counters=672
    origins=32768 token_ring=132120576 low_ring_into_gate_up=1032192 activation_ring=49545216

pack_adapters<<<28, 1024, 0>>>
  op=6 factors=[{features=2048 expert_stride=32768 feature_stride=1 rank_stride=2048 rank=16 boxes=32
    source={data=gate_up_lora_a} fp4_order=True}, {features=1536 expert_stride=24576 feature_stride=16 rank_stride=1
    rank=16 offset=65536 boxes=24 source={data=gate_up_lora_b} tile=256 paired=True}] packed=adapters stride=114688
    experts=16
plan_few<<<1, 1024, 0>>> early
  op=6 ids={data=ids wide=True count=8*tokens experts=16} slots=slot_keys plan={load=load computed=computed
    summary=summary windows=windows counters=counters origins=origins tile_rows=128 row_step=16 window_tiles=12}
forward_fp4<<<130, 384, 232448>>> cluster=2 early
  op=6 pass={summary=summary windows=windows counters=counters origins=origins results=result_slots tokens={region=x
    stride=x_stride} repeats={} token_ring=token_ring saved=saved scales=[{data=gate_up_scales expert_stride=98304
    stride=64 lines=768 columns=2048}, {data=gate_up_scales expert_stride=98304 stride=64 first_line=768 lines=768
    columns=2048}, {data=down_scales expert_stride=49152 stride=24 lines=2048 columns=768}] activation={alpha=1.0
    limit=inf} rank_slots=8192 top_k=8 cluster_blocks=2 row_box=64 window_rows=1536 ring_windows=21 pull_shift=3
    opening_tickets=780 narrow_lag=7 adapters=adapters adapter_stride=114688 terms=[{low_ring=low_ring_into_gate_up
    slices=1 map=3 stages=8 scale=1.0 widening=65536}, {}, {}, {}]} saved_rows=saved_rows
    activation_ring=activation_ring activation_windows=21 lag=23
  map 0: gate_up (1024, 768, 16, 1024, 1572864, 64, 128, True, False)
  map 1: gate_up+786432 (1024, 768, 16, 1024, 1572864, 64, 128, True, False)
  map 2: down (384, 2048, 16, 384, 786432, 64, 128, True, False)
  map 3: token_ring (4096, 1536, 21, 4096, 6291456, 128, 64, True, False)
  map 4: activation_ring (1536, 1536, 21, 1536, 2359296, 128, 64, True, False)
finish<<<130, 768, 0>>> early
  op=6 fills=[{data=y bytes=4096*tokens value=-1}] slots=slot_keys rows=result_slots stride=4096 row_count=-1
    weights={data=weights wide=True} tokens=tokens top_k=8 row_bytes=4096 spans=8 sums=y
""",
    )


def test_a_whole_backward_with_adapters_and_loans():
    layer = layer_of(L, H, I, ranks=(0, 16))
    assert_expected_inline(
        whole(backward_plan(BALANCED, layer, T, K, trained=False)),
        """\
buffers: slot_keys=32768 adapters=1835008 loans=432 spares=19103744 row_weights=262144 summary=36 windows=1952
    counters=1920 origins=262144 row_of=262144 copy_of=32768 copies_of_tokens=16777216 token_ring=125829120
    carries=294912 copies_of_grads=16777216 grad_ring=125829120 hidden_ring=94371840 weighted_ring=47185920
    dot_ring=737280 low_ring_into_down=983040 low_ring_from_down=983040

sort<<<32, 1024, 5124>>>
  op=7 ids={data=ids wide=True count=8*tokens experts=128 chunk=256 chunks=32 domains=1 domain_slots=2147483647}
    weights={data=weights wide=True} starts=workspace+2304 sorted=workspace+3072 slots=slot_keys warps=8 pass_flags=3
publish<<<98, 1024, 0>>> early
  op=7 copies=[{source=x stride=x_stride target=workspace+68608}, {source=grad stride=grad_stride
    target=workspace+4262912}] tokens=tokens row_bytes=4096
pack_adapters<<<28, 1024, 0>>> early
  op=7 factors=[{features=768 expert_stride=12288 feature_stride=1 rank_stride=768 rank=16 boxes=12
    source={data=down_lora_a}}, {features=2048 expert_stride=32768 feature_stride=16 rank_stride=1 rank=16 offset=24576
    boxes=32 source={data=down_lora_b}}, {features=768 expert_stride=12288 feature_stride=1 rank_stride=768 rank=16
    offset=90112 boxes=12 source={data=down_lora_a} tile=128}] packed=adapters stride=114688 experts=16 in_group=True
balance<<<1, 128, 15016>>> early waits
  op=7 barrier={timeout_ns=timeout_ns flags=512 own_flags=workspace+512 rounds=workspace+256 tag=16 last_step=1
    signature={tag=tag code=code terms=3914483520} signatures=1792 own_signatures=workspace+1792} starts=2304
    loans=loans prices={barrier=827 shelve=465 repay=896 borrow=233 fetch=1757} local_experts=16 domains=1
    spare_experts=2 backward=True

plan<<<33, 256, 1460>>>
  op=7 starts=2304 sorted=3072 local_experts=16 domains=1 rank_slots=8192 align=1 capacity=-1 row_of=row_of
    copy_of=copy_of top_k=8 owner_first=True saved_rows=saved_rows loans=loans spare_experts=2 weights={data=row_weights
    wide=True} backward=True least_windows=True summary=summary windows=windows counters=counters origins=origins
    tile_rows=192 row_step=16 window_tiles=8
lend<<<130, 512, 0>>> early
  op=7 loans=loans shelves=workspace+8457216 shelf_bytes=9551872 tensors=[{source=gate_up expert_stride=6291456
    width=6291456 lines=1}, {source=down expert_stride=3145728 offset=6291456 width=3145728 lines=1}, {source=adapters
    expert_stride=114688 offset=9437184 width=114688 lines=1}] local_experts=16
await_lenders<<<1, 128, 0>>> early waits
  op=135 barrier={timeout_ns=timeout_ns flags=512 own_flags=workspace+512 rounds=workspace+256 tag=16 last_step=1}
    loans=loans

backward<<<130, 384, 232448>>> cluster=2 early
  op=7 pass={summary=summary windows=windows counters=counters origins=origins results=93763584 tokens={region=68608
    stride=4096 copies=copies_of_tokens} repeats={row_of=row_of copy_of=copy_of room=4096} token_ring=token_ring
    saved=saved spares={loans=loans shelves=8457216 experts=spares stride=9551872 pieces=292 first=16
    adapters=spares+9437184} activation={alpha=1.0 limit=inf} rank_slots=8192 top_k=8 cluster_blocks=2 row_box=96
    window_rows=1536 ring_windows=20 pull_shift=2 opening_tickets=774 narrow_lag=3 adapters=adapters
    adapter_stride=114688 terms=[{}, {low_ring=low_ring_into_down slices=1 map=19 stages=6 scale=1.0},
    {low_ring=low_ring_from_down slices=1 map=5 stages=16 scale=1.0 narrowing=24576 widening=90112}, {}]}
    grads={region=4262912 stride=4096 copies=copies_of_grads} scalars=127318016 row_weights=row_weights
    grad_ring=grad_ring hidden_ring=hidden_ring weighted_ring=weighted_ring dot_ring=dot_ring carries=carries
    carry_tiles=3 products=[{thin={data=d_down_lora_a} a_map=9 b_map=17 m=768 n=16}, {thin={data=d_down_lora_b}
    thin_transposed=True a_map=8 b_map=16 m=2048 n=16 first_task=1 first_tile=1 first_owed=12288},
    {first_task=2147483647}, {first_task=2147483647}, {first_task=2147483647}, {first_task=2147483647},
    {first_task=2147483647}, {first_task=2147483647}] product_tasks=3 recompute_lag=4 lag=4 inboxes=37112832
    inbox_floats=45056
  map 0: gate_up (4096, 768, 16, 4096, 6291456, 128, 64, True, False)
  map 1: gate_up+3145728 (4096, 768, 16, 4096, 6291456, 128, 64, True, False)
  map 2: down (1536, 2048, 16, 1536, 3145728, 128, 64, True, False)
  map 12: spares (4096, 768, 2, 4096, 9551872, 128, 64, True, False)
  map 13: spares+3145728 (4096, 768, 2, 4096, 9551872, 128, 64, True, False)
  map 14: spares+6291456 (1536, 2048, 2, 1536, 9551872, 128, 64, True, False)
  map 3: token_ring (4096, 1536, 20, 4096, 6291456, 128, 96, True, False)
  map 4: hidden_ring (3072, 1536, 20, 3072, 4718592, 128, 96, True, False)
  map 5: grad_ring (4096, 1536, 20, 4096, 6291456, 128, 96, True, False)
  map 6: token_ring (4096, 1536, 20, 4096, 6291456, 128, 64, True, False)
  map 7: hidden_ring (3072, 1536, 20, 3072, 4718592, 128, 64, True, False)
  map 8: grad_ring (4096, 1536, 20, 4096, 6291456, 128, 64, True, False)
  map 9: weighted_ring (1536, 1536, 20, 1536, 2359296, 128, 64, True, False)
  map 19: weighted_ring (1536, 1536, 20, 1536, 2359296, 128, 96, True, False)
  map 16: low_ring_into_down (32, 1536, 20, 32, 49152, 32, 64, True, False)
  map 17: low_ring_from_down (32, 1536, 20, 32, 49152, 32, 64, True, False)
barrier<<<1, 128, 0>>> early waits
  op=71 timeout_ns=timeout_ns flags=512 own_flags=workspace+512 rounds=workspace+256 tag=16 last_step=1

repay<<<130, 768, 0>>>
  op=7 loans=loans inboxes=workspace+37112832 inbox_floats=45056 products=[{thin={data=d_down_lora_a} a_map=9 b_map=17
    m=768 n=16}, {thin={data=d_down_lora_b} thin_transposed=True a_map=8 b_map=16 m=2048 n=16 first_task=1 first_tile=1
    first_owed=12288}] local_experts=16
finish<<<130, 768, 0>>> early
  op=7 fills=[{data=d_down_lora_a bytes=393216 value=-1}, {data=d_down_lora_b bytes=1048576 value=-1}, {data=d_x
    bytes=4096*tokens value=-1}, {data=d_weights bytes=32*tokens value=-1}] slots=slot_keys rows=workspace+93763584
    stride=4096 row_count=-1 weights={data=workspace+127318016 wide=True} tokens=tokens top_k=8 row_bytes=4096 spans=8
    sums=d_x gathered={data=d_weights wide=True}
""",
    )
