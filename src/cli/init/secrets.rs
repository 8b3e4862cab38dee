//! Guesses from a column's name whether it holds a secret.

/// These mark a secret wherever they stand in a column's name.
const SECRET_FRAGMENTS: [&str; 12] = [
    "password",
    "passwd",
    "passphrase",
    "passcode",
    "secret",
    "token",
    "credential",
    "apikey",
    "privatekey",
    "encrypted",
    "cardnumber",
    "creditcard",
];

/// These do so only as whole words: `pin` is a secret, and `shipping` is not.
const SECRET_WORDS: [&str; 17] = [
    "pass", "pwd", "pw", "hash", "digest", "salt", "key", "pin", "otp", "totp", "mfa", "jwt",
    "ssn", "cvv", "cvc", "iban", "recovery",
];

pub fn looks_secret(column: &str) -> bool {
    let mut spaced = String::new();
    for (previous, letter) in " ".chars().chain(column.chars()).zip(column.chars()) {
        if previous.is_lowercase() && letter.is_uppercase() {
            spaced.push(' ');
        }
        spaced.extend(letter.to_lowercase());
    }
    let words: Vec<_> = spaced.split(|letter: char| !letter.is_alphabetic()).collect();
    let joined = words.concat();
    SECRET_FRAGMENTS.iter().any(|fragment| joined.contains(fragment))
        // A column called just `key` is usually the name of a setting.
        || joined != "key" && words.iter().any(|word| SECRET_WORDS.contains(word))
}

#[cfg(test)]
mod tests {
    use super::looks_secret;

    #[test]
    fn secrets_are_told_from_names_that_only_resemble_them() {
        for secret in ["password_hash", "APIKey", "stripeKey", "reset_token", "SSN", "pin2"] {
            assert!(looks_secret(secret), "{secret}");
        }
        for plain in ["shipping", "key", "keyword", "hashtag", "passenger", "email"] {
            assert!(!looks_secret(plain), "{plain}");
        }
    }
}
