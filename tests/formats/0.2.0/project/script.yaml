name: "caf\xE9"
run: echo hello | tee $PODLEASE_OUTPUT_DIR/a.txt
