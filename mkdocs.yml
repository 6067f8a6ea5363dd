site_name: fetchml_ray
theme: {name: readthedocs, highlightjs: false}
exclude_docs: "*.py"
# Links to the repository's examples and notebooks lead outside the site. A test checks all links.
validation: {anchors: warn, links: {not_found: info, unrecognized_links: info}}
nav:
  - index.md
  - tutorial.md
  - troubleshooting.md
  - Running jobs:
      [job-file.md, environments.md, after-submitting.md, sweeps.md, several-nodes.md, tracking.md,
       keeping-results.md, ui.md, slurm.md, ray-jobs.md]
  - Running a cluster:
      [clusters.md, machines.md, accounts.md, tls.md, security.md, failures.md, settings.md]
  - Reference: [commands.md, reference/commands.md, reference/python.md, reference/http.md]
  - The project: [architecture.md, testing.md, benchmarks.md]
