# @package _global_
# Commands write only where `output` says, so Hydra's own directories and logs are off.
defaults:
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  hydra_logging:
    # At Hydra's own level, every library's log messages would be printed too.
    root: {level: WARNING}
    loggers: {hydra: {level: INFO}, hydra_plugins: {level: INFO}}
  help:
    template: |
      ${hydra.help.header}

      Settings, with their defaults. Change one with KEY=VALUE:

      $CONFIG
