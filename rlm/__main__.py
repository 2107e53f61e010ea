from rlm.hosts.cli import main

main()
