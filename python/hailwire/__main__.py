from hailwire.cli.main import main

main()
