"""What a device holds during a step."""

import torch

import plait
from support import activation_bytes, in_new_process, llama


def saved_by_autograd(model, ids):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(input_ids=ids, labels=ids)
    return sum(storages.values()) - sum(storages.get(weight.data_ptr(), 0) for weight in model.parameters())


def check_the_peak():
    model, batch = llama(24), torch.randint(128, (1, 8, 32))
    saved = saved_by_autograd(model, batch[0, :2])
    weights, layer = (sum(p.nbytes for p in module.parameters()) for module in (model, model.model.layers[0]))
    plait.parallelize(model, plait.make_mesh(fsdp=4))
    activations = activation_bytes(model, batch)
    # A quarter each of the weights, the gradients and two moments comes to the weights once.
    assert plait.metrics()["peak_bytes"] <= 1.1 * (weights + 2 * layer + saved)
    model.activation_checkpointing_enable()
    assert activation_bytes(model, batch) < weights / 4 + activations / 5


def test_fsdp_holds_its_share_and_checkpointing_drops_the_activations():
    in_new_process(4, check_the_peak)


def accumulation_peaks():
    model = plait.parallelize(llama(2), plait.make_mesh(fsdp=2))
    # Beside rows this long, a few gradients held for a slower peer are small, and twelve sets of them are not.
    return [activation_bytes(model, torch.randint(128, (count, 2, 128))) for count in (2, 12)]


def test_accumulated_gradients_are_added_as_they_come():
    two, twelve = in_new_process(2, accumulation_peaks)
    assert twelve < 1.2 * two
