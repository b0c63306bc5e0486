"""The mock GPU runs kernels as CUDA does, refuses what CUDA refuses, and has CUDA's traits."""

import ctypes
import multiprocessing
import os
import resource
import signal

import pytest
import torch
import torch.nn.functional as F

import gpus

pytestmark = pytest.mark.skipif(gpus.REAL or not gpus.AVAILABLE, reason="needs the mock that `make test` builds")
aten = torch.ops.aten
INVALID_VALUE, INVALID_CONTEXT = 1, 201


def with_the_mock(log, function, arguments):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gpus.mock()
    function(*arguments)


@pytest.fixture
def run(tmp_path):
    """Calls a function in a new process, which must succeed unless the mock is to end it with `fault`."""

    def call(function, *arguments, fault=None):
        log = tmp_path / "log"
        process = multiprocessing.get_context("forkserver").Process(
            target=with_the_mock, args=(log, function, arguments)
        )
        process.start()
        process.join()
        output = log.read_text()
        assert process.exitcode == (-signal.SIGABRT if fault else 0), output
        assert (fault or "") in output

    return call


def on_gpu(*tensors):
    return [gpus.mock().to_gpu(tensor) for tensor in tensors]


class Kernel:
    """Its body sees `float* x` and the thread's number `t`."""

    def __init__(self, body):
        text = f"""struct Arguments {{ float* x; }};
            extern "C" __global__ void test(const __grid_constant__ Arguments arguments) {{
              float* x = arguments.x;
              const int t = threadIdx.x;
              {body}
            }}"""
        self.cuda = cuda = ctypes.CDLL(None)
        context, program, module, self.function = (ctypes.c_void_p() for _ in range(4))
        size, options = ctypes.c_size_t(), ctypes.c_char_p(b"--gpu-architecture=sm_90")
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        cuda.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"test.cu", 0, None, None)
        assert cuda.nvrtcCompileProgram(program, 1, ctypes.byref(options)) == 0
        cuda.nvrtcGetCUBINSize(program, ctypes.byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        cuda.nvrtcGetCUBIN(program, cubin)
        assert cuda.cuModuleLoadData(ctypes.byref(module), cubin) == 0
        assert cuda.cuModuleGetFunction(ctypes.byref(self.function), module, b"test") == 0

    def launch(self, address, blocks=1, threads=64):
        arguments = ctypes.byref(ctypes.pointer(ctypes.c_void_p(address)))
        blocks = ctypes.c_uint(blocks)
        return self.cuda.cuLaunchKernel(self.function, blocks, 1, 1, threads, 1, 1, 0, None, arguments, None)


def sum_rows():
    kernel = Kernel("""
        __shared__ float warps[2];
        float sum = *reach((const float*)x + blockIdx.x * blockDim.x + t);
        for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
        if (t % 32 == 0) warps[t / 32] = sum;
        __syncthreads();
        *reach(x + blockIdx.x * blockDim.x + t) = warps[0] + warps[1];""")
    rows = torch.arange(5 * 64.0).view(5, 64)
    sums = rows.sum(1, keepdim=True).expand(5, 64)
    whole, edges = on_gpu(rows, rows)
    assert kernel.launch(whole.data_ptr(), blocks=5) == 0
    assert torch.equal(whole.cpu(), sums)
    gpus.mock().settings.edge_blocks = 1
    kernel.launch(edges.data_ptr(), blocks=5)
    assert torch.equal(edges.cpu(), torch.cat([sums[:1], rows[1:4], sums[4:]]))

    for sizes in {"blocks": 0}, {"blocks": 2**31}, {"threads": 1025}:
        assert kernel.launch(whole.data_ptr(), **sizes) == INVALID_VALUE
    kernel.cuda.cuCtxSetCurrent(None)
    assert kernel.launch(whole.data_ptr()) == INVALID_CONTEXT


def test_a_kernel_runs_and_a_bad_launch_is_refused(run):
    run(sum_rows)


def write_far():
    huge = aten.new_empty(*on_gpu(torch.zeros(1, dtype=torch.int8)), [2**32 + 64])
    Kernel("*reach((char*)x + (1ll << 32) + t) = t;").launch(huge.data_ptr())
    assert huge[-64:].cpu().tolist() == list(range(64))


def test_an_allocation_may_pass_4_gib(run):
    run(write_far)


def compute_builtins():
    def apply(expression, values):
        (x,) = on_gpu(values)
        Kernel(f"float& v = *reach(x + blockIdx.x); v = {expression};").launch(x.data_ptr(), len(values), 1)
        return x.cpu()

    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = torch.cat([halves, (halves[1:] + halves[:-1]) / 2, halves * 1.0003, torch.tensor([65520.0])])
    actual = apply("from_half(to_half(v))", values)
    torch.testing.assert_close(actual, values.half().float(), rtol=0, atol=0, equal_nan=True)
    chances = torch.tensor([1e-30, 1e-5, 0.3, 0.5, 0.9, 1 - 1e-7])
    torch.testing.assert_close(apply("normcdfinv(v)", chances), torch.special.ndtri(chances.double()).float())


def test_builtins(run):
    run(compute_builtins)


def launch_on(place, body):
    x = torch.zeros(62)
    x = x if place == "host" else gpus.mock().to_gpu(x, 1 if place == "other GPU" else 0)
    address = x.data_ptr()
    if place == "freed":
        del x
    Kernel(body).launch(address)


@pytest.mark.parametrize(
    ("place", "body", "fault"),
    [
        ("own", "*reach(x + t) = 0;", "writes out of bounds"),
        ("own", "*reach((const float*)x - 1);", "reads out of bounds"),
        ("own", "*reach((const float4*)x + 15);", None),
        ("own", "*reach((float4*)x + 15) = {};", "writes out of bounds"),
        ("own", "*reach((const float4*)(x + 2));", "misaligned"),
        ("own", "if (t < 32) __syncthreads();", "barrier that only some"),
        ("own", "if (t != 5) __shfl_xor_sync(~0u, 0.0f, 1);", "shuffle that only some"),
        ("freed", "*reach(x) = 0;", "freed"),
        ("other GPU", "*reach(x) = 0;", "another GPU"),
        ("host", "*reach(x) = 0;", "not pinned"),
    ],
)
def test_a_fault_in_a_kernel_ends_the_process(run, place, body, fault):
    run(launch_on, place, body, fault=fault)


def count():
    mock = gpus.mock()
    x, ids = on_gpu(torch.ones(4, 4), torch.tensor([1, 2]))
    assert aten.new_empty(x, [3]).cpu().isnan().all()
    mock.reset()
    y = torch.addmm(x, x.t(), x)[1:].clone()
    assert (mock.launches(), mock.waits()) == (["addmm", "copy_"], [])
    y.sum().item(), y.cpu(), y.nonzero(), aten.index(y, [y > 0]), aten.index(y, [ids]), ids.unique()
    aten.repeat_interleave(ids), aten.repeat_interleave(ids, output_size=3), y.copy_(torch.ones(3, 4), True)
    reasons = ["item", "download", "nonzero", "index", "_unique2", "repeat_interleave", "pageable upload"]
    assert [reason for reason, _ in mock.waits()] == reasons


def test_launches_and_waits_are_counted(run):
    run(count)


def attend(kernel, q, k, v, gradient, bias=None, dropout=0.0):
    """Gives the result, the logsumexp and the three gradients."""
    q, k, v, gradient = on_gpu(q, k, v, gradient)
    bias = None if bias is None else on_gpu(bias)[0]
    forward = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    backward = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward")
    if kernel == "flash":
        out, sums, *lengths, state, unused, _ = forward(q, k, v, dropout, True)
        gradients = backward(gradient, q, k, v, out, sums, *lengths, dropout, True, state, unused)
    elif kernel == "cudnn":
        out, sums, *lengths, seed, offset, _ = forward(q, k, v, bias, True, dropout, True)
        gradients = backward(gradient, q, k, v, out, sums, seed, offset, bias, *lengths, dropout, True)
    else:
        out, sums, seed, offset = forward(q, k, v, bias, True, dropout, True)
        gradients = backward(gradient, q, k, v, bias, out, sums, seed, offset, dropout, [True] * 3 + [False], True)
    return [tensor.cpu().float() for tensor in (out, sums, *gradients[:3])]


def check_attention():
    torch.manual_seed(0)
    for kernel, key_heads in ("flash", 2), ("cudnn", 2), ("efficient", 4):
        q, k, v, gradient = (torch.randn(2, heads, 9, 8).half() for heads in (4, key_heads, key_heads, 4))
        inputs = [tensor.float().requires_grad_() for tensor in (q, k, v)]
        expected = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        out, _, *gradients = attend(kernel, q, k, v, gradient)
        expected = [expected, *torch.autograd.grad(expected, inputs, gradient.float())]
        torch.testing.assert_close([out, *gradients], expected, atol=1e-2, rtol=1e-2)
        # The result is linear in the values, so this holds only if backward drops what forward dropped.
        dropped, *_, of_v = attend(kernel, q, k, v, gradient, dropout=0.5)
        torch.testing.assert_close((dropped * gradient).sum(), (of_v * v).sum(), atol=0.1, rtol=0)
        assert not torch.equal(dropped, attend(kernel, q, k, v, gradient, dropout=0.5)[0])

    x = torch.randn(1, 1, 64, 8).bfloat16()
    out, sums, *_ = attend("efficient", x, x, x, x, x.new_full((1, 1, 64, 64), torch.finfo(x.dtype).min))
    assert not out.any()
    assert not sums.any()
    assert attend("cudnn", x, x, x, x, x.new_zeros(1, 1, 64, 64))[2].isnan().all()

    def choice(dtype, mask=None):
        (heads,) = on_gpu(x.to(dtype))
        return torch.nn.attention.SDPBackend(aten._fused_sdp_choice(heads, heads, heads, mask)).name

    settings = gpus.mock().settings
    assert choice(torch.bfloat16) == "CUDNN_ATTENTION"
    assert (choice(torch.float32), choice(torch.float64)) == ("EFFICIENT_ATTENTION", "MATH")
    settings.prefers_cudnn = False
    assert choice(torch.float16) == "FLASH_ATTENTION"
    assert choice(torch.float16, *on_gpu(torch.zeros(64, 64).half())) == "EFFICIENT_ATTENTION"
    settings.architecture = 75
    assert choice(torch.float16) == "EFFICIENT_ATTENTION"
    with pytest.raises(RuntimeError, match="sm_75"):
        attend("flash", *[x.half()] * 4)


def test_attention(run):
    run(check_attention)


def check_traits():
    mock = gpus.mock()
    integers, floats = on_gpu(torch.ones(1, 1, 2, 2, dtype=torch.int64), torch.ones(4))
    for refused in (
        lambda: integers[0, 0] @ integers[0, 0],
        lambda: F.conv2d(integers, integers),
        lambda: F.max_pool2d(integers, 2),
    ):
        with pytest.raises(NotImplementedError, match="'Long'"):
            refused()

    image, weight = on_gpu(torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last), torch.randn(4, 3, 2, 2))
    mock.reset()
    assert F.max_pool2d(F.conv2d(image, weight), 2).is_contiguous(memory_format=torch.channels_last)
    assert mock.layouts()[0] == ("convolution", ["channels_last", "contiguous"])

    rows, experts = torch.ones(7, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
    operands = on_gpu(rows, experts, torch.tensor([3, 5], dtype=torch.int32))
    mock.reset()
    product = aten._grouped_mm(*operands)
    assert (mock.launches(), mock.waits()) == (["_grouped_mm"], [])
    assert product[:5].cpu().eq(8).all()
    assert product[5:].cpu().isnan().all()

    torch.use_deterministic_algorithms(True)
    assert integers.histc(2, 0, 2).cpu().tolist() == [0, 4]
    with pytest.raises(RuntimeError, match="deterministic"):
        floats.histc(2, 0, 2)


def test_traits_of_library_kernels(run):
    run(check_traits)


def renormalize(bad_id):
    aten.embedding_renorm_(*on_gpu(torch.ones(4, 3), torch.tensor([bad_id])), 1.0, 2.0)


def cut_within_16_bytes():
    square = torch.ones(8, 8).bfloat16()
    aten._grouped_mm(*on_gpu(square, square, torch.tensor([3, 8], dtype=torch.int32)))


@pytest.mark.parametrize("call", [(renormalize, 4), (renormalize, -1), (cut_within_16_bytes,)])
def test_a_device_side_assert_ends_the_process(run, call):
    run(*call, fault="device-side assert")
