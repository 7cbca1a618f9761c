# @package _global_
device: auto  # auto, cpu, cuda or cuda:N
precision: auto  # auto (bf16 where the hardware supports it), bf16, float16 or float32
batch_size: 8
flip: false  # Average with the mirror image
scales: [1.0]  # Average over these scales, such as [0.75,1,1.25]
cuda_graph: false  # On a GPU, capture the forward pass as a CUDA graph
workers: 0  # Processes that decode the images, for a GPU that threads cannot saturate. 0 uses threads.
