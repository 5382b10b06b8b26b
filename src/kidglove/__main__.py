from kidglove.cli import main

main()
