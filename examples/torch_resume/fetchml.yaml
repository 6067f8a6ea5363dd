name: spirals
command: python train.py --epochs {epochs} --lr {lr} --out {results_dir}
params: {epochs: 60, lr: 3e-3}
resources: {cpus: 2, memory: 4GB}
env: {OMP_NUM_THREADS: 1}
preemptible: true
resume: {if_exists: checkpoint.pt, args: [--resume, "{checkpoint}"]}
metrics:
  patterns: {accuracy: 'epoch (?P<step>\d+) .*accuracy: (\S+)'}
