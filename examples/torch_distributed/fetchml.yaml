name: spirals-ddp
nodes: 2
command: torchrun train.py --steps {steps} --out {results_dir}
params: {steps: 2000}
retries: 1
resume: {if_exists: "step-*", args: [--resume, "{checkpoint}"]}
metrics:
  patterns: {loss: 'step (?P<step>\d+) +loss: (\S+)'}
