run: echo $N > $PODLEASE_OUTPUT_DIR/n.txt
sweep:
  env.N:
  - 1
  - 2
