# Prints each file that is named, after a + and before a NUL. An unreadable one gives only the NUL.
cd || :
for path; do
    if [ -f "$path" ] && [ -r "$path" ]; then printf +; tr -d '\000' <"$path"; fi
    printf '\0'
done
