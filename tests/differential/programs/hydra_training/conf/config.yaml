defaults:
  - model: linear
  - _self_

steps: 10
seed: ${oc.decode:${oc.env:TRIAL}}
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.9

hydra:
  run:
    dir: outputs/run
  job:
    chdir: true
  job_logging:
    formatters:
      simple:
        format: "[%(name)s][%(levelname)s] %(message)s"
