# Makes the environment that was built last the one in use. What its build has generated for an
# editable package, such as a compiled module, joins that package's code.
: "${state?}"
built=$(readlink -v "$state/python_env.next") || exit
for link in "$built"/generated/*.target; do
    [[ -L $link ]] || continue
    target=$(readlink "$link")
    mkdir -p "$target" && cp -rPf --remove-destination "${link%.target}/." "$target" || exit
done
ln -sfn "$built" "$state/python_env"
