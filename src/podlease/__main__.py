from podlease.cli import main

main()
