# Runs a compiler, and keeps its messages beside the object file for .ci/check_ptxas.py.
set -o pipefail
for argument; do
  [ "$previous" = -o ] && log=$argument.log
  previous=$argument
done
"$@" 2>&1 | tee "$log" | sed -E '/^ptxas info +: (Compil|Function|Used|[0-9])|^ +[0-9]+ bytes stack/d'
