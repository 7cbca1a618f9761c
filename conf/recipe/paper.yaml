# The training settings of one network. `snet`, `rnet` and `retrain` each have these settings.
epochs: 150
steps: null  # A fixed number of steps, in place of epochs and their limits
min_steps: 1
max_steps: null
batch_size: ${trainer.batch_size}
optimizer: sgd  # sgd (momentum 0.9) or adamw
lr: 0.007  # Decays by the poly rule. It is never scaled with the number of devices.
encoder_lr_scale: 1.0
weight_decay: 0.0005
warmup: 0.0  # The fraction of the steps over which the rate rises
gradient_clip: null  # The maximum gradient norm
loss: null  # {_target_: ...} of a loss for the parsing heads, in place of cross-entropy and Dice
dice: 0.0  # The weight of a Dice loss beside cross-entropy
balance: 0.0  # In cross-entropy, a class's weight is its pixel frequency to the power of -balance
loss_stride: 1  # The losses count every nth row and column of a mask
zoom: [0.5, 1.5]
color: 0.0  # The strength of color augmentation, from 0 to 1
