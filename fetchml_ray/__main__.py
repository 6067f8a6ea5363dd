from fetchml_ray.cli.main import main

main()
