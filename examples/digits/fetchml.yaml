name: digits
command: python train.py --lr {lr} --width {width} --epochs {epochs} --seed {seed} --out {results_dir}
params: {lr: 1e-3, width: 64, epochs: 20, seed: 0}
resources: {cpus: 1, memory: 1GB}
env: {OMP_NUM_THREADS: 1}
metrics:
  patterns: {loss: 'loss: (\S+)', accuracy: 'accuracy: (\S+)'}
resume: {if_exists: checkpoint.pkl, args: [--resume, "{checkpoint}"]}
