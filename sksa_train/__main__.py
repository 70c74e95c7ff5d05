from sksa_train.cli.app import main

main()
