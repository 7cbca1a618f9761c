# @package trainer.loggers.csv
_target_: pytorch_lightning.loggers.CSVLogger
save_dir: ${output}/csv
name: "{phase}"
