# This plays a Java tool that is told the size of its heap. The large sample needs 500 MB.
sample=$1
heap=$2
if [ "$sample" = large ] && [ "$heap" -lt 500 ]; then
    echo "java.lang.OutOfMemoryError: Java heap space" >&2
    exit 1
fi
echo "$sample: sorted with $heap MB"
