from shardwright.cli.main import main

main()
