//! Two ends of a new connection prove to each other that they hold the job's secret.
//!
//! Each sends a greeting with a random challenge. The caller proves itself first, so a stranger who
//! connects is given nothing to guess the secret from. Every field has a fixed size.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::secret::{HOW_TO_SHARE, Secret, random};
use crate::protocol::frame::VERSION;

const MAGIC: &[u8; 8] = b"purine\r\n";
/// How long the other end may take over its next few bytes.
const PROMPT: Duration = Duration::from_secs(10);

/// Why a connection came to nothing.
#[derive(Debug)]
pub(super) enum Refusal {
    Io(io::Error),
    Stranger,
    Version(u32),
    OtherJob,
    OtherSecret,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => write!(f, "{error}"),
            Self::Stranger => write!(f, "it is not a Purine rank"),
            Self::Version(theirs) => write!(
                f,
                "it speaks protocol version {theirs}, and this rank version {VERSION}. \
                 Run the same build everywhere"
            ),
            Self::OtherJob => write!(f, "it belongs to another job"),
            Self::OtherSecret => write!(f, "it holds another secret. {HOW_TO_SHARE}"),
        }
    }
}

/// What admits a connection to a job.
#[derive(Clone)]
pub(super) struct Credentials {
    pub job: [u8; 32],
    secret: Secret,
    version: u32,
}

impl Credentials {
    pub fn new(job: &str, secret: Secret) -> Self {
        Self { job: Sha256::digest(job).into(), secret, version: VERSION }
    }

    /// The part of the end that connected.
    pub fn show(&self, stream: &TcpStream) -> Result<(), Refusal> {
        prepare(stream)?;
        self.prove_first(stream)
    }

    /// The part of the end that listened.
    pub fn check(&self, stream: &TcpStream) -> Result<(), Refusal> {
        prepare(stream)?;
        self.prove_second(stream)
    }

    /// [`show`](Self::show) on any stream.
    pub fn prove_first(&self, mut stream: impl Read + Write) -> Result<(), Refusal> {
        let (mine, theirs) = self.greet(&mut stream)?;
        stream.write_all(&self.secret.prove(&[b"caller", &*mine, &theirs].concat()))?;
        let proof: [u8; 32] = read(stream)?;
        let is_proven = self.secret.verify(&[b"answer", &*mine, &theirs].concat(), &proof);
        is_proven.then_some(()).ok_or(Refusal::OtherSecret)
    }

    /// [`check`](Self::check) on any stream.
    pub fn prove_second(&self, mut stream: impl Read + Write) -> Result<(), Refusal> {
        let (mine, theirs) = self.greet(&mut stream)?;
        let proof: [u8; 32] = read(&mut stream)?;
        if !self.secret.verify(&[b"caller", &*theirs, &mine].concat(), &proof) {
            stream.write_all(&[0; 32])?;
            return Err(Refusal::OtherSecret);
        }
        Ok(stream.write_all(&self.secret.prove(&[b"answer", &*theirs, &mine].concat()))?)
    }

    /// Exchanges greetings, and returns this end's and the other's.
    fn greet(&self, mut stream: impl Read + Write) -> Result<(Vec<u8>, Vec<u8>), Refusal> {
        let mine = [&MAGIC[..], &self.version.to_le_bytes(), &self.job, &random()?].concat();
        stream.write_all(&mine)?;
        if read(&mut stream)? != *MAGIC {
            return Err(Refusal::Stranger);
        }
        let version = read(&mut stream)?;
        let job = read(&mut stream)?;
        let challenge: [u8; 32] = read(&mut stream)?;
        match u32::from_le_bytes(version) {
            theirs if theirs != self.version => Err(Refusal::Version(theirs)),
            _ if job != self.job => Err(Refusal::OtherJob),
            _ => Ok((mine, [&MAGIC[..], &version, &job, &challenge].concat())),
        }
    }
}

fn prepare(stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PROMPT))?;
    stream.set_write_timeout(Some(PROMPT))
}

fn read<const N: usize>(mut stream: impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// What the caller and the listener each conclude.
    fn shake(
        caller: impl FnOnce(&TcpStream) -> Result<(), Refusal>,
        listener: &Credentials,
    ) -> [String; 2] {
        let acceptor = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = TcpStream::connect(acceptor.local_addr().unwrap()).unwrap();
        let far = acceptor.accept().unwrap().0;
        std::thread::scope(|scope| {
            let listening = scope.spawn(move || listener.check(&far));
            [caller(&near), listening.join().unwrap()].map(|outcome| format!("{outcome:?}"))
        })
    }

    #[test]
    fn both_ends_learn_what_differs() {
        let secret = Secret::fresh().unwrap();
        let credentials = Credentials::new("job", secret.clone());
        let against = |other: Credentials| shake(|stream| other.show(stream), &credentials);
        assert_eq!(against(credentials.clone()), ["Ok(())"; 2]);
        assert_eq!(
            against(Credentials::new("job", Secret::fresh().unwrap())),
            ["Err(OtherSecret)"; 2]
        );
        assert_eq!(against(Credentials::new("other", secret)), ["Err(OtherJob)"; 2]);
        let newer = Credentials { version: 99, ..credentials.clone() };
        assert_eq!(against(newer), [format!("Err(Version({VERSION}))"), "Err(Version(99))".into()]);
    }

    #[test]
    fn a_caller_without_the_secret_is_shown_no_proof() {
        let credentials = Credentials::new("job", Secret::fresh().unwrap());
        let guess = |mut stream: &TcpStream| {
            credentials.greet(stream)?;
            stream.write_all(&[7; 32])?;
            assert_eq!(read(stream)?, [0; 32]);
            Ok(())
        };
        assert_eq!(shake(guess, &credentials), ["Ok(())", "Err(OtherSecret)"]);
    }
}
