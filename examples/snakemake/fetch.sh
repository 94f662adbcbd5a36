# This plays a download whose first try fails.
if [ "$MULLIGAN_ATTEMPT" = 1 ]; then
    echo "curl: (56) Recv failure: Connection reset by peer" >&2
    exit 56
fi
echo ACGT
