"""Fine-tunes a DDPM pipeline of diffusers, given by name or folder, on images of stripes."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMPipeline

import plait

plait.use_spmd()

set_seed(0)
accelerator = Accelerator()
pipeline = DDPMPipeline.from_pretrained(sys.argv[1] if sys.argv[1:] else "google/ddpm-cifar10-32")
model, scheduler = pipeline.unet.train(), pipeline.scheduler
size = model.config.sample_size
images = (torch.arange(size) * torch.rand(24, 3, 1, 1)).sin().expand(-1, -1, size, -1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for (clean,) in loader:
    # Drawn on the CPU, a seed gives the same noise on every kind of device.
    noise = torch.randn(clean.shape).to(clean.device)
    steps = torch.randint(scheduler.config.num_train_timesteps, (len(clean),)).to(clean.device)
    loss = torch.nn.functional.mse_loss(model(scheduler.add_noise(clean, noise, steps), steps).sample, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}")

sample = pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="np").images
if accelerator.is_main_process:
    pipeline.save_pretrained("runs/diffusion")
accelerator.end_training()
