from shardbag.cli.main import main

main()
