# Prints each file that is named in Base64, between a + and a NUL. An unreadable one gives the NUL.
cd || :
for path; do
    if [ -f "$path" ] && [ -r "$path" ]; then printf +; base64 <"$path"; fi
    printf '\0'
done
