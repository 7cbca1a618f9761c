# @package trainer.loggers.tensorboard
_target_: pytorch_lightning.loggers.TensorBoardLogger
save_dir: ${output}/tensorboard
name: "{phase}"
