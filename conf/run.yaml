defaults:
  - data: figures
  - recipe@snet: paper
  - recipe@rnet: paper
  - recipe@retrain: paper
  - shared/command
  - _self_

name: run  # Also the W&B group
output: outputs/${name}
seed: 0
phase: retrain  # The last phase to run: snet, rnet or retrain. Earlier ones are reused or computed.
rounds: 1
pretrained: true  # false starts both encoders from random weights
sized_for: gpu  # Which sizes the strong recipe takes: gpu, cpu, or auto for the accelerator in use
drafts: 200  # The number of top-ranked unlabeled images that get a draft mask
reuse_stale_code: false  # true reuses cached stages even if the code that computed them has changed

snet:
  encoder: resnet101s.gluon_in1k  # Any timm model with feature maps, or hf-hub:owner/name
  pretrained: ${pretrained}  # true, false, or a file of timm weights
  init: null  # A model to start from. Its encoder, width and output stride replace those here.
  width: 256  # Channels of the decoder
  output_stride: 16  # Of a ResNet: 16, or 32 for speed
  size: [384, 384]  # Height and width of the input
  pseudo_labels: {flip: false, scales: [1.0]}  # Test-time augmentation of the masks that this network passes to the next phase

rnet:
  encoder: resnet101.a1_in1k
  pretrained: ${pretrained}
  frozen: false  # Train only the layers after the encoder, which then sees the image alone
  width: 256
  output_stride: 16
  size: ${snet.size}
  pseudo_labels: {flip: false, scales: [1.0]}
  loss_stride: 2
  gsm: true
  lcm: true
  nodes: channels  # channels, as in the paper, or parts
  n_high: 4  # High-level nodes of GSM
  alpha: 0.5  # The weight of GSM's nodes in LCM
  node_size: 64
  grid: 24  # With nodes=channels, maps are pooled to grid × grid before they become nodes
  reads_mask: true  # false replaces the input mask with ignored pixels
  mask_dropout: 0.0  # The fraction of training masks that are replaced with ignored pixels
  mask_errors: 0.0  # The mean number of synthetic errors in each of the others
  training_mask_scale: 1.0  # The S-Net predicts the training masks at this scale. Other scales than 1 cause realistic errors.
  views: null  # Sample each image from this many fixed augmentations, so that its features can be cached
  cache_gb: 0  # Disk space for a frozen encoder's features

retrain:
  batch_size: ${snet.batch_size}
  masks: rectified  # For the unlabeled images: rectified, raw (no R-Net), or none (a supervised control)
  start: fresh  # fresh (as the first S-Net started) or snet (from its trained weights)
  labeled_share: null  # The fraction of labeled images in a batch. null samples all images uniformly.

trainer:
  accelerator: auto  # auto, cpu or gpu
  devices: 1  # A number, or auto for every GPU. torchrun and srun set it themselves.
  backend: auto  # auto (NCCL on GPUs), or gloo, with which several ranks can share one GPU
  sync_batchnorm: true  # On several GPUs: true, false, or auto (only where batch_size is below 8)
  precision: auto  # auto (bf16 where the hardware supports it), bf16, float16 or float32
  batch_size: 10  # On each device
  accumulate: 1  # Batches in a step
  cuda_graph: auto  # Capture each step on a GPU: true, false, or auto (unless there is a custom loss or a callback)
  compile: false  # torch.compile for training: false, true, or auto (long phases on one GPU)
  predict_batch_size: 8
  workers: auto  # Loader processes for each device
  checkpoint_seconds: 60
  log_every: 20  # Steps between points of the training curves
  callbacks: {}  # Lightning callbacks, as NAME: {_target_: ...}
  loggers: {}  # Further Lightning loggers, in the same form. +logger=csv and +logger=tensorboard add one.
  validations: 4  # Points of the val curve during a phase

wandb:
  mode: auto  # auto (online only if you are logged in), offline or disabled
  project: hgr_lightning
  entity: null
  tags: []
  overlays: false  # true uploads some val images with their masks

hydra:
  sweep:
    dir: ${output}/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  callbacks:
    summary:
      _target_: hgr_lightning.commands.sweep.SweepSummary
  help:
    header: |-
      Train a human parser: python -m hgr_lightning.run +experiment=NAME data.root=DIRECTORY
      Experiments: demo, custom_semi, ccp_semi, ccp_semi_cpu, lip_semi, lip_full, lip_supervised, lip_ablation,
      lip_best, atr_semi, atr_supervised, atr_best. Add +debug=smoke to try one in under a minute.
