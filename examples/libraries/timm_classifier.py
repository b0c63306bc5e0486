"""Fine-tunes a ResNet of timm, with timm's optimizer, loss and moving average, to count stripes."""

import timm
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3

import plait

plait.use_spmd()

set_seed(0)
accelerator = Accelerator()
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4)
labels = torch.randint(4, (24,))
images = (torch.arange(64) * (1 + labels.view(-1, 1, 1, 1)) / 8).sin() + torch.randn(24, 3, 64, 64)
optimizer = create_optimizer_v2(model, lr=0.001)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
average = ModelEmaV3(accelerator.unwrap_model(model), decay=0.5)

for batch, wanted in loader:
    loss = LabelSmoothingCrossEntropy()(model(batch), wanted)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    average.update(model)
    accelerator.print(f"loss {loss.item():.4f}")

accelerator.save_model(average.module, "runs/timm_classifier")
accelerator.end_training()
