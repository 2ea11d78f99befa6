"""Models and set-ups that could go wrong without an error."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import torch_ep
from tests.training import _model as m
from torch_ep._compat import fsdp as compat


def skipping(rank, device, compiled):
    model = m.Model()
    with m.spread(model, device, (1, 1, 4)) as group:
        if compiled:
            torch.compiler.reset()
            for block in model.blocks:
                block.compile(backend=compiled, fullgraph=True)
        model(*m.batch(rank, 8, device)).backward()
        group.check()
        model.skipped = rank % 2
        model(*m.batch(rank, 8, device)).backward()
        with pytest.raises(torch_ep.OutOfStepError, match=r"blocks\.(0.*blocks\.1|1.*blocks\.0)\.experts"):
            group.check()
    return compiled and compiled.frame_count


@pytest.mark.parametrize("device", m.DEVICES)
def test_ranks_that_skip_different_layers_are_told_which(ranks, device):
    m.on_ranks(ranks, skipping, device, None)


def test_compiled_blocks_share_one_graph_and_keep_their_tags(ranks):
    assert m.on_ranks(ranks, skipping, "cpu", CompileCounter()) == [1] * m.RANKS


def assert_one_model(model):
    for name, tensor in (m.weights(model) | dict(model.named_buffers())).items():
        everyones = [None] * m.RANKS
        dist.all_gather_object(everyones, tensor.cpu())
        for theirs in everyones if name != "noise" else everyones[dist.get_rank() % 2 :: 2]:
            assert torch.equal(theirs, tensor.cpu()), name


def initialize(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def own_seeds(rank, device, shape, fsdp, meta):
    with torch.device("meta" if meta else device):
        model = m.Model(layers=1).to(m.DTYPES[device])
    torch.manual_seed(rank)
    initialize(model)
    if shape[0] > 1:
        model.register_buffer("noise", torch.rand(3, device=device))
    with m.spread(model, device, shape, fsdp=fsdp):
        if meta:
            initialize(model.to_empty(device=device))
            model.noise.uniform_()
        x, scores = m.batch(rank, 8, device)
        model(x.to(m.DTYPES[device]), scores).backward()
        assert_one_model(model)


@pytest.mark.parametrize(
    ("shape", "fsdp", "meta"), [((2, 1, 2), True, False), ((2, 1, 2), True, True), ((1, 2, 2), False, False)], ids=str
)
@pytest.mark.parametrize("device", m.DEVICES)
def test_ranks_with_different_seeds_train_one_model(ranks, device, shape, fsdp, meta):
    m.on_ranks(ranks, own_seeds, device, shape, fsdp, meta)


def descending(rank, device):
    for order, names, seen in ([3, 2, 1, 0], ("ep",), "3, 2, 1, 0"), ([[0, 2], [1, 3]], ("shard", "ep"), "0, 2, 1, 3"):
        with pytest.raises(ValueError, match=rf"must ascend along .* \[{seen}\]"):
            torch_ep.parallelize(m.Model(), DeviceMesh(device, order, mesh_dim_names=names), max_tokens=8, top_k=2)


def test_a_mesh_whose_ranks_do_not_ascend_is_refused(ranks):
    m.on_ranks(ranks, descending, "cpu")


class Adapted(nn.Module):
    def __init__(self, base, device):
        super().__init__()
        self.base, self.a = base, nn.Parameter(torch.randn(m.HIDDEN, device=device) / 8)

    def forward(self, x):
        return self.base(x) + (x * self.a).to(x.dtype)


def late_adapter(rank, device):
    model = m.Model()
    original = copy.deepcopy(model)
    with m.spread(model, device, (2, 1, 2)):
        for each, seed in (model, rank), (original, 0):
            torch.manual_seed(seed)
            each.blocks[0].dense = Adapted(each.blocks[0].dense, device)
        # As PEFT does, this goes around the model's hooks.
        m.assert_trains_like_one_process(model, original, device, call=model.forward)


@pytest.mark.parametrize("device", m.DEVICES)
def test_parameters_that_are_added_later_are_one_model_too(ranks, device):
    m.on_ranks(ranks, late_adapter, device)


def evaluated_adapter(rank, device, mode):
    model, batch = m.Model(1), m.batch(rank, 8, device)
    original = copy.deepcopy(model)
    with m.spread(model, device, (2, 1, 2)):
        model(*batch).backward()  # FSDP cannot make its first gather in inference mode.
        for each, seed in (model, rank), (original, 0):
            torch.manual_seed(seed)
            each.blocks[0].dense = Adapted(each.blocks[0].dense, device)
        with mode():
            torch.testing.assert_close(model(*batch), m.OneProcess(original, torch.float32, device)([batch]))
        with torch.no_grad():
            model.blocks[0].dense.a += rank  # as an initialisation from each rank's own activations does
        model(*batch).backward()
        assert torch.equal(model.blocks[0].dense.a, original.blocks[0].dense.a)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_later_parameters_are_one_model_in_an_evaluation_too(ranks, mode):
    m.on_ranks(ranks, evaluated_adapter, "cpu", mode)


def optimizer_after_evaluation(rank, device):
    model, batch = m.Model(1), m.batch(rank, 8, device)
    with m.spread(model, device, (1, 1, 4), reshard_after_forward=False):

        def evaluate():
            with torch.no_grad():
                return model(*batch)

        def step(optimizer):
            model(*batch).backward()
            optimizer.step()
            model.zero_grad()

        model.blocks[0].router.requires_grad_(False)
        before, optimizer = evaluate(), m.sgd([model.blocks[0].router.weight, model.blocks[0].experts.down_proj])
        step(optimizer)  # A frozen parameter's copy does no harm.
        assert (after := evaluate()) != before

        optimizer.add_param_group({"params": [model.first.weight]})
        for each in optimizer, m.sgd(model.parameters()):
            with pytest.raises(ValueError, match=r"gathered copy of \S+\.weight.*before the model's first forward"):
                step(each)
        assert evaluate() == after

        for unit in model, *model.blocks:
            unit.reshard()
        first = m.whole(model.first.weight)
        step(m.sgd(model.parameters()))
        assert not torch.equal(m.whole(model.first.weight), first)


def test_an_optimizer_that_holds_gathered_copies_is_refused(ranks):
    m.on_ranks(ranks, optimizer_after_evaluation, "cpu")


def under_ddp(rank, device, shape):
    model = m.Model().to(device)
    original = copy.deepcopy(model)
    with m.spread(model, device, shape, fsdp=False):
        model.double().float()  # replaces the experts' tensors
        ddp = nn.parallel.DistributedDataParallel(model)
        call = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")(ddp.__call__)
        m.assert_trains_like_one_process(model, original, device, call=call)


@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("device", m.DEVICES)
def test_ddp_leaves_the_experts_alone(ranks, device, shape):
    m.on_ranks(ranks, under_ddp, device, shape)


def around_the_hooks(rank, device):
    model = m.Model(layers=1)
    alone, batches = copy.deepcopy(model), m.uneven_batches(0, device)
    with m.spread(model, device, (2, 1, 2), fsdp=False):
        model.double().float().forward(*batches[rank]).backward()
    for batch in batches:
        (alone(*batch) / m.RANKS).backward()
    torch.testing.assert_close(*(m.gradients(each.blocks[0].experts) for each in (model, alone)))


def test_converted_experts_are_averaged_even_if_the_models_hooks_never_run(ranks):
    m.on_ranks(ranks, around_the_hooks, "cpu")


def new_activation(rank, device):
    model = m.Model(layers=1)
    alone, batch = copy.deepcopy(model), m.batch(rank, 8, device)
    with m.spread(model, device, (1, 2, 2)), torch.no_grad():
        torch.compiler.reset()
        model.blocks[0].compile(backend="eager", fullgraph=True)
        before = model(*batch)
        for each in model, alone:
            each.blocks[0].experts.activation = torch_ep.SwiGLU(up_offset=40.0)
        torch.testing.assert_close(model(*batch), alone(*batch))
        assert not torch.allclose(before, alone(*batch), rtol=1e-2)


def test_a_change_of_activation_is_seen(ranks):
    m.on_ranks(ranks, new_activation, "cpu")


def unsaved_buffers(rank, device):
    with torch.device("meta"):
        model = m.Model(layers=1)
        model.register_buffer("known", torch.arange(3.0, device="cpu"), persistent=False)
        for name, dtype in ("table", torch.float32), ("positions", torch.int64), ("mask", torch.bool):
            model.blocks[0].register_buffer(name, torch.ones(3, dtype=dtype), persistent=False)
    with m.spread(model, device, (1, 1, 4)):
        initialize(model.to_empty(device=device))
        for name in "table", "positions", "mask":
            with pytest.raises(ValueError, match=rf"the buffer blocks\.0\.{name} has no values"):
                model(*m.batch(rank, 8, device))
            getattr(model.blocks[0], name).zero_()
        assert model(*m.batch(rank, 8, device)).isfinite()
        assert model.known.tolist() == [0, 1, 2]


def test_a_buffer_that_to_empty_dropped_is_kept_or_named(ranks):
    m.on_ranks(ranks, unsaved_buffers, "cpu")


def hugging_face(rank, device):
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=32, moe_intermediate_size=16, head_dim=16)
    counts = dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, num_experts=8)
    config = Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2, mlp_only_layers=[0], initializer_range=0.3)
    torch.manual_seed(0)
    stock, tokens = AutoModelForCausalLM.from_config(copy.deepcopy(config)), torch.randint(32, (1, 12))
    for how in "load", "initialize":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        with m.spread(model, device, (1, 2, 2)), torch.no_grad():
            assert all(isinstance(layer, FSDPModule) for layer in model.model.layers)  # the dense one too
            model.to_empty(device=device)
            if how == "load":
                set_model_state_dict(model, stock.state_dict(), options=StateDictOptions(full_state_dict=True))
                torch.testing.assert_close(model(tokens).logits, stock(tokens).logits, rtol=1e-4, atol=1e-4)
            else:
                model.init_weights()
                for name, weight in m.weights(model).items():
                    assert weight.ndim == 1 or len(weight.unique(dim=0)) == len(weight), name


def test_a_hugging_face_model_from_the_meta_device(ranks):
    pytest.importorskip("transformers")
    m.on_ranks(ranks, hugging_face, "cpu")


def drawn(rank, device):
    with torch.device("meta"):
        model = m.Model(layers=1)
    with m.spread(model, device, (1, 2, 2)):
        torch.manual_seed(0)
        initialize(model.to_empty(device=device))
        nn.init.trunc_normal_(model.blocks[0].experts.down_proj)
        for name, weight in m.weights(model).items():
            assert len(weight.unique(dim=0)) == len(weight), name


@pytest.mark.parametrize("device", m.DEVICES)
def test_no_two_ranks_draw_the_same_numbers(ranks, device):
    m.on_ranks(ranks, drawn, device)


def settings(rank, device):
    model = m.Model()
    model.blocks[1].experts = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, 72, activation=torch_ep.ReLU2(), bias=True)
    alone = copy.deepcopy(model)
    with m.spread(model, device, (1, 1, 4), max_tokens=None, ranks_per_domain=2, spare_experts=1) as group:
        config = group._config
        assert (config.intermediate, config.spare_experts, config.ranks_per_domain) == (72, 1, 2)
        for tokens in 4, 4 + 100 * rank:
            batch = m.batch(rank, tokens, device)
            torch.testing.assert_close(model(*batch), alone(*batch))
        group.check()


def test_the_group_gets_the_largest_intermediate_size_and_follows_the_inputs(ranks):
    m.on_ranks(ranks, settings, "cpu")


def refused(rank, device):
    scalar, strided, borrowed = (m.Model(layers=1) for _ in range(3))
    scalar.temperature = nn.Parameter(torch.tensor(1.0))
    strided.first.weight = nn.Parameter(strided.first.weight.T)
    borrowed.first.extra = borrowed.blocks[0].experts.down_proj
    root = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, 8)
    root.dense = nn.Linear(8, 8)
    for model, message in (
        (scalar, "the scalar temperature; give it shape"),
        (strided, r"first\.weight, which is not contiguous"),
        (borrowed, r"blocks\.0\.experts shares a parameter with first, as extra"),
        (root, "put it inside another module"),
    ):
        with pytest.raises(ValueError, match=message):
            m.spread(model, device, (1, 2, 2))
        assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_what_fsdp_cannot_shard_is_refused_before_the_model_changes(ranks):
    m.on_ranks(ranks, refused, "cpu")


def float32_gradients(rank, device, shape, meta=False):
    model = m.Model(layers=1).to("meta" if meta else device, torch.bfloat16)
    matrices = model.blocks[0].experts.parameters
    for matrix in matrices():
        matrix.grad_dtype = torch.float32
    if shape[1] > 1 and not compat.keeps_grad_dtype():
        with pytest.raises(ValueError, match="sets grad_dtype, which FSDP drops"):
            m.spread(model, device, shape)
        return
    with m.spread(model, device, shape):
        if meta:
            initialize(model.to_empty(device=device))
        sums = []
        for _ in range(3):
            x, scores = m.batch(rank, 8, device)
            model(x.bfloat16(), scores).backward()
            sums.append([m.whole(matrix.grad) for matrix in matrices()])
    for once, _, thrice in zip(*sums, strict=True):
        assert once.dtype == torch.float32
        assert not torch.equal(thrice, thrice.bfloat16().float())
        torch.testing.assert_close(thrice, 3 * once, rtol=1e-5, atol=1e-6 * once.abs().max().item())


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2)], ids=str)
@pytest.mark.parametrize("device", m.DEVICES)
def test_float32_gradients_of_bfloat16_experts_are_never_rounded(ranks, device, shape):
    m.on_ranks(ranks, float32_gradients, device, shape)


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2)], ids=str)
def test_float32_gradients_survive_to_empty(ranks, shape):
    m.on_ranks(ranks, float32_gradients, "cpu", shape, True)
